"""Timing a command from outside, and printing figures beside their targets."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """Peak resident memory."""
    code: int

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def cost_of(*command, repeats=1):
    """The run with the median time."""
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, process.returncode))
    return sorted(costs)[repeats // 2]


def product(*arguments, code, repeats=1):
    cost = cost_of(sys.executable, "-m", "bisect_prec", *arguments, repeats=repeats)
    assert cost.code == code, f"exit {cost.code} from {arguments}"
    return cost


def in_child(function, *arguments):
    """A child's peak memory starts at its parent's, so the parent must not build large models itself."""
    script = f"from {function.__module__} import {function.__name__} as f; import sys; f(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True)


def show(what, figure, target=None, met=None):
    print(f"{what:48}{figure!s:34}{'' if target is None else f'{target}: ' + ('met' if met else 'MISSED')}", flush=True)
