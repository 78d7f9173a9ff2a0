"""The main screen's actions that need the model: heat maps, what-ifs, a new tolerance, and saving."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from rich.text import Text
from textual.geometry import Size

from ...base.phrases import counted
from ...errors import InputError
from ...report import NodeResult, Report
from ...report.readings import in_words
from ..headline import headline
from ..marks import culprit_word, plain
from .browser import Browser
from .dialogs import Prompt
from .heatmap import HeatMap
from .jobs import CANCELLED, Job, Jobs
from .keys import PANES
from .panes import Trial

if TYPE_CHECKING:
    from ...analysis.analysis import Analysis

_TICK_SECONDS = 0.2


class Workbench(Browser):
    def __init__(self, report: Report, analysis: "Analysis | None", report_path: Path | None) -> None:
        super().__init__(report)
        self.jobs = Jobs(self, report, analysis, report_path)
        self.trials: list[Trial] = []
        self.written: list[str] = []
        """What was saved, in words."""
        self._heat_node: int | None = None
        self._heat: HeatMap | str | None = None
        """That node's map, why it has none, or None while it is read."""
        self._last_seen: int | None = None
        self._result = Text()

    def on_mount(self) -> None:
        self.set_interval(_TICK_SECONDS, self._tick)

    def on_unmount(self) -> None:
        self.jobs.cancel()

    def _tick(self) -> None:
        """Show progress, and read the tensors of a node once the cursor rests on it."""
        if self.node == self._last_seen != self._heat_node:
            self._read_tensors()
        self._last_seen = self.node
        if self.jobs.running:
            self.footer.redraw()

    def job_text(self) -> Text:
        return plain(self.jobs.status(), "cyan") or self._result.copy()

    def _tell(self, result: str, style: str = "bold") -> None:
        """A job may end while the cursor moves, so its result stays until Esc or the next job."""
        self._result = Text.assemble(plain(result, style), (" (Esc)", "dim"))
        self.say("")

    def _failed(self, problem: str) -> None:
        if problem == CANCELLED:
            self.complain(problem)
        else:
            self._tell(problem, "yellow")

    def pane_lines(self, room: Size) -> list[Text]:
        if self.pane == "What-if":
            return self.panes.what_if(frozenset(self.wide), self.trials, room.width)
        if self.pane != "Heat map":
            return super().pane_lines(room)
        heat = self._heat if self.node == self._heat_node else None
        if self.node is None:
            heat = "Put the cursor on a node to see where in its tensor the error is."
        if isinstance(heat, HeatMap):
            return self.panes.heat_map(heat, *room)
        return self.panes.note(heat or "Reading the tensors…", room.width)

    def _is_free(self) -> bool:
        if self.jobs.is_busy:
            self.complain("One job runs at a time. Wait for this one, or cancel it.")
        return not self.jobs.is_busy

    def _start(self, job: Job) -> None:
        if self._heat is None:
            self._heat_node = None
        self._result = Text()
        self.jobs.start(job)
        self.say("")

    def action_cancel(self) -> None:
        self._result = Text()
        self.jobs.cancel()
        self.say("")

    def action_pane(self, position: int) -> None:
        if isinstance(self._heat, str):
            self._heat_node = self._heat = None
        super().action_pane(position)
        if self.node != self._heat_node:
            self._read_tensors()

    def _read_tensors(self) -> None:
        index = self.node
        if self.pane != "Heat map" or index is None or self.jobs.is_busy:
            return
        node = self.report.nodes[index]

        def show(heat: HeatMap | str) -> None:
            self._heat_node, self._heat = index, f"{heat} Press 2 to try again." if heat == CANCELLED else heat
            self.detail.redraw()
            self.footer.redraw()

        self._heat_node, self._heat = index, None
        self.jobs.start(Job("Heat map", lambda analysis: _heat_map(analysis, node), show, show, gives_way=True))

    def action_axis(self, side: int) -> None:
        if self.pane == "Heat map" and self.node == self._heat_node and isinstance(self._heat, HeatMap):
            self._heat.next_axis(side)
        self.action_pane(PANES.index("Heat map"))

    def action_mark(self) -> None:
        members = self.outline.members
        if self.wide.issuperset(members):
            self.wide.difference_update(members)
        else:
            self.wide.update(members)
        self.modules.forget_lines()
        self.follow(f"{counted(len(self.wide), 'node')} marked as wide. w tries it, and e writes that model.")

    def action_unmark_all(self) -> None:
        self.wide.clear()
        self.modules.forget_lines()
        self.follow()

    def _marked_names(self) -> list[str]:
        return [self.report.nodes[index].name for index in sorted(self.wide)]

    def action_what_if(self) -> None:
        if not self.wide:
            return self.complain("Mark a node or a module with m first.")
        nodes, names = frozenset(self.wide), self._marked_names()

        def work(analysis: "Analysis") -> Trial:
            from ...repair.widen import what_if

            result = what_if(analysis.case, names)
            return Trial(nodes, result.wide, result.ratio, result.outputs, result.raised)

        def done(trial: Trial) -> None:
            self.trials.append(trial)
            self.action_pane(PANES.index("What-if"))

        if self._is_free():
            self._start(Job("What-if", work, done, self._failed))

    def _ask(self, question: str, suggestion: str, job_for: Callable[[str], Job]) -> None:
        def answered(answer: str | None) -> None:
            try:
                if answer is not None:
                    self._start(job_for(answer))
            except InputError as error:
                self.complain(str(error))

        if self._is_free():
            self.app.push_screen(Prompt(question, suggestion), answered)

    def action_tolerance(self) -> None:
        def job_for(answer: str) -> Job:
            rtol, atol = _tolerance(answer)

            def work(analysis: "Analysis") -> tuple["Analysis", Report]:
                changed = analysis.changed(replace(analysis.settings, rtol=rtol, atol=atol))
                return changed, changed.report

            return Job("New tolerance", work, done, self._failed)

        def done(result: tuple["Analysis", Report]) -> None:
            self.jobs.analysis, report = result
            self.trials.clear()
            self.load(report)
            culprit = f" The {culprit_word(report)} is {report.culprit.node}; c goes there." if report.culprit else ""
            self._tell(f"{report.verdict.upper()}: {headline(report)[0]}{culprit}")

        setup = self.report.setup
        now = " ".join(f"{limit:g}" for limit in (setup.rtol, setup.atol) if limit is not None)
        self._ask("The tolerance, as RTOL or RTOL ATOL. Leave it empty for the default.", now, job_for)

    def action_repro(self, shrink: bool = True) -> None:
        names = [self.report.nodes[index].name for index in self.outline.members]
        what = f"{names[0] if len(names) == 1 else counted(len(names), 'node')} with the recorded inputs"
        if shrink and self.report.culprit and names == [self.report.culprit.node]:
            names, what = [], "a minimal repro of the culprit"

        def job_for(answer: str) -> Job:
            folder = _path(answer)
            return Job("Repro", lambda s: _save_folder(s, folder, names), self._wrote, self._failed, writes=True)

        self._ask(f"Save {what} in this new folder:", _unused("repro", ""), job_for)

    def action_export(self) -> None:
        names, setup = self._marked_names(), self.report.setup

        def job_for(answer: str) -> Job:
            path = _path(answer)
            return Job("Export", lambda s: _export(s, path, names), self._wrote, self._failed, writes=True)

        question = f"Write the model in {setup.subject}, with {counted(len(names), 'marked node')} kept wide, to:"
        self._ask(question, _unused(f"{PurePath(setup.model or 'model').stem}.mixed", ".onnx"), job_for)

    def _wrote(self, text: str) -> None:
        self.written.append(text)
        self._tell(text)


def _heat_map(analysis: "Analysis", node: NodeResult) -> HeatMap:
    from ...repair.saving.results import tensors_of

    got, reference = tensors_of(analysis, node.name)
    return HeatMap(node, got, reference, analysis.case.mask)


def _save_folder(analysis: "Analysis", folder: Path, names: list[str]) -> str:
    from ...repair.repro.requests import save_nodes, save_repro

    return str(save_nodes(analysis, folder, names) if names else save_repro(analysis, folder))


def _export(analysis: "Analysis", path: Path, keep: list[str]) -> str:
    from ...repair.to_float import save_converted

    fix = save_converted(analysis, path, keep)
    verdict = "fails" if (fix.ratio_after or 0) > 1 else "passes"
    required = f", {len(fix.required):,} of them because they must be" if fix.required else ""
    written = f"Wrote {path} in {fix.precision}, with {counted(len(fix.keep), 'node')} kept in {fix.wide}{required}."
    return " ".join([written, f"It {verdict}: {in_words(fix.reading_after)}.", *fix.notes])


def _tolerance(text: str) -> tuple[float | None, float | None]:
    try:
        limits = [float(word) for word in text.split()]
    except ValueError:
        limits = [math.nan]
    if len(limits) > 2 or not all(0 <= limit < math.inf for limit in limits):
        raise InputError(f"{text} is not a tolerance. Give one or two numbers from zero up, as in 0.01 1e-4.")
    rtol, atol = [*limits, None, None][:2]
    return rtol, atol


def _path(answer: str) -> Path:
    if not answer:
        raise InputError("No name was given, so nothing was written.")
    return Path(os.path.expanduser(answer))


def _unused(stem: str, suffix: str) -> str:
    names = (f"{stem}{f'-{count}' if count > 1 else ''}{suffix}" for count in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
