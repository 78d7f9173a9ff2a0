"""Makes the pictures in docs/images from a real analysis.

Run it in the model's folder, since the pictures show the paths as they are typed:

    python PROJECT/docs/make_images.py flan_t5.onnx flan_t5.npz --precision float16
"""

import argparse
import asyncio
import io
import re
import shlex
from pathlib import Path

from rich.console import Console
from rich.text import Text

from bisect_prec import Report, analyze
from bisect_prec.base.files import write_atomically
from bisect_prec.views.terminal import report_lines
from bisect_prec.views.tui import Explorer
from bisect_prec.views.tui.app import COLOURS

IMAGES = Path(__file__).parent / "images"
FONTS = '"DejaVu Sans Mono", Menlo, Consolas, monospace'


def first_screen(report: Report, command: str) -> str:
    console = Console(file=io.StringIO(), record=True, width=100, force_terminal=True)
    for line in Text(f"$ {command}", "bold"), *report_lines(report, console):
        console.print(line)
    return console.export_svg(title="bisect-prec", theme=COLOURS)


async def explorer(report: Report) -> str:
    app = Explorer(report)
    async with app.run_test(size=(140, 39)) as pilot:
        await pilot.pause()
        return app.export_screenshot()


def offline(svg: str) -> str:
    """rich's template fetches a font from a CDN. Use the reader's own instead."""
    return re.sub(r"@font-face\s*{[^}]*}\s*", "", svg).replace("Fira Code, monospace", FONTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--precision", default="float16")
    given = parser.parse_args()
    if Path(given.model).is_absolute() or Path(given.data).is_absolute():
        parser.error("give relative paths, since the pictures show them")
    report = analyze(given.model, given.data, precision=given.precision)
    command = shlex.join(["bisect-prec", given.model, given.data, "--precision", given.precision])
    IMAGES.mkdir(exist_ok=True)
    for name, svg in ("tree.svg", first_screen(report, command)), ("tui.svg", asyncio.run(explorer(report))):
        write_atomically(IMAGES / name, offline(svg).encode())


if __name__ == "__main__":
    main()
