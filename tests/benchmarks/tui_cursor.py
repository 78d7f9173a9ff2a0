"""How long the TUI takes from a key to the frame that shows its effect.

python -m tests.benchmarks.tui_cursor REPORT.json

The app runs on a pseudo-terminal, so the time includes reading the key and writing the frame.
"""

import argparse
import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import termios
import time

from bisect_prec.report import Report

SIZES = ((80, 24), (160, 50))
# `l` opens a module or steps into it, so with `j` it walks through nodes and modules alike.
MOVES = {"down": "lj" * 50, "up": "k" * 100, "crossing": "]" * 60, "upstream": "c[uuu" * 8, "shares": ">" * 40}
# A frame is complete when nothing more has come for this long.
SILENCE = 0.06


def last_output(terminal, patience):
    """The time of the last byte of the next burst of output, or None if there is none."""
    last = None
    while select.select([terminal], [], [], SILENCE if last else patience)[0]:
        os.read(terminal, 1 << 16)
        last = time.perf_counter()
    return last


def measure(path, columns, rows):
    terminal, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(rows)}
    command = [sys.executable, "-m", "bisect_prec", "view", path]
    with subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner, env=environment) as app:
        try:
            last_output(terminal, 60)
            while last_output(terminal, 3):
                pass
            for name, keys in MOVES.items():
                times = []
                for key in keys:
                    start = time.perf_counter()
                    os.write(terminal, key.encode())
                    if end := last_output(terminal, 1):
                        times.append(1000 * (end - start))
                if app.poll() is not None:
                    sys.exit("The TUI stopped.")
                yield name, times
        finally:
            app.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report")
    path = parser.parse_args().report
    print(f"{len(Report.load(path).nodes):,} nodes; milliseconds from key to frame")
    print(f"{'size':8}{'move':10}{'keys':>6}{'median':>8}{'95%':>8}{'worst':>8}")
    for columns, rows in SIZES:
        for name, times in measure(path, columns, rows):
            figures = statistics.median(times), statistics.quantiles(times, n=20)[-1], max(times)
            print(f"{f'{columns}x{rows}':8}{name:10}{len(times):6}" + "".join(f"{x:8.1f}" for x in figures), flush=True)


if __name__ == "__main__":
    main()
