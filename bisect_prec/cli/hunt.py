"""bisect-prec hunt MODEL"""

import sys
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base import phrases
from ..base.jsonform import to_json
from ..errors import InputError
from ..settings import Settings, flags_of
from .help import command
from .options import (
    DEPLOYING,
    GENERATING,
    JUDGING,
    LOADING,
    Decorator,
    path_option,
    with_json,
    with_model,
    with_settings,
)

if TYPE_CHECKING:
    from ..analysis.analysis import Analysis
    from ..extras.hunt.search import SeedSearch
    from ..report import Report


def _count(flag: str, help: str) -> Decorator:
    return click.option(flag, default=1000, show_default=True, metavar="N", help=help)


@command
@with_model
@_count("--seeds", "How many seeds to try, from --seed upwards.")
@with_settings(*GENERATING, *JUDGING, "reference", "exhaustive", "budget", *DEPLOYING, *LOADING)
@_count("--push", "How many moves to try on the worst inputs, or 0.")
@path_option("--save-pushed", metavar="FILE.npz", help="Save the pushed input.")
@with_json
def hunt(model: Path, seeds: int, settings: Settings, push: int, save_pushed: Path | None, json: Path | None) -> None:
    """Try random inputs seed by seed, push the worst further within their ranges, and bisect what fails.

    The seeds and the pushing each stop after --budget seconds.
    Exit codes: 0 nothing failed, 1 a seed or the pushed input fails, 2 inconclusive or bad input.
    """

    from ..api import open_analysis
    from ..base.files import check_writable, write_atomically
    from ..extras.hunt.search import run_hunt
    from ..extras.hunt.trial import Trials, for_data
    from ..repair.saving.arrays import save_npz
    from ..views.findings import Paragraph
    from ..views.hunt import Replays, hunt_paragraphs
    from .console import Terminal

    if seeds < 1 or push < 0:
        raise InputError("--seeds must be at least 1, and --push at least 0.")
    if save_pushed and not push:
        raise InputError("--push 0 leaves nothing for --save-pushed to save. Leave one out.")
    with Terminal() as terminal:
        analysis = open_analysis(model, None, settings, terminal)
        check_writable([json, save_pushed], analysis.input_files)
        trials = Trials(analysis.model, analysis.dataset, analysis.study, settings)
        found, feeds = run_hunt(trials, range(settings.seed, settings.seed + seeds), push, settings.budget, terminal)

        worst, pushed = found.seeds.worst, found.pushed and found.pushed.worst
        replays = Replays(_command([model], replace(settings, seed=worst.seed)) if worst else None, None)
        if pushed and feeds and save_pushed:
            save_npz(save_pushed, feeds.items())
            replays = replays._replace(pushed=_command([model, save_pushed], for_data(settings, pushed.seed)))
        if pushed and found.only_pushed_fails:
            report = open_analysis(
                analysis.model, save_pushed or feeds, for_data(settings, pushed.seed), terminal
            ).report
        else:
            report = _seed_report(analysis, found.seeds)
        if json:
            figures = to_json(found) | {
                "bisected": "pushed" if found.only_pushed_fails else "seed",
                "replay": replays._asdict(),
            }
            write_atomically(json, dumps(to_json(report) | {"hunt": figures}, allow_nan=False).encode())

        terminal.say(*hunt_paragraphs(found, report, replays))
        if save_pushed and not pushed:
            terminal.say(Paragraph("Note", f"No input was worse than the seeds, so {save_pushed} was not written."))
        if worst and report.verdict == "fail":
            title = "The pushed input" if found.only_pushed_fails else f"Seed {worst.seed}"
            terminal.show_bisected(title, report)
    sys.exit(report.exit_code)


def _seed_report(analysis: "Analysis", seeds: "SeedSearch") -> "Report":
    """The worst seed's report. It is no pass if another seed could not be judged, or if this one failed before."""
    seed = seeds.worst.seed if seeds.worst else seeds.undefined[-1]
    report = analysis.changed(replace(analysis.settings, seed=seed)).report

    if report.verdict != "pass" or not (seeds.undefined or seeds.failing):
        return report
    if seeds.failing:
        return replace(report, verdict="inconclusive", undefined=f"Seed {seed} failed once, and then passed.")
    return replace(report, verdict="inconclusive", undefined=f"For seed {seeds.undefined[0]}, {seeds.why_undefined}")


def _command(files: list[Path], settings: Settings) -> str:
    options = {name: value for name, value in settings.changed().items() if name not in ("budget", "seed")}
    return phrases.command(["bisect-prec", *map(str, files), *flags_of(to_json(options) | {"seed": settings.seed})])
