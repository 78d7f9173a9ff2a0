"""Drives the TUI from a plain test function."""

import asyncio
import functools
from contextlib import asynccontextmanager
from unittest import mock

from bisect_prec.views.tui import Explorer


def asynchronous(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    return run


async def _pass_messages(_):
    """A count of turns does not depend on the machine's load, as a sleep does."""
    for _ in range(100):
        await asyncio.sleep(0)


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.main = pilot, pilot.app, pilot.app.main

    async def press(self, *keys):
        """Textual's pilot sleeps twice after each key. Only a screen that opens or closes has timers to wait for."""
        for key in keys:
            screen = self.app.screen
            with mock.patch("textual.app.wait_for_idle", _pass_messages):
                await self.pilot.press(key)
            await self.pilot.pause(0 if self.app.screen is screen else None)

    async def answer(self, text):
        """Replaces what a prompt suggests."""
        self.app.screen.query_one("Input").value = text
        await self.pilot.pause()
        await self.press("enter")

    async def wait(self):
        while self.main.jobs.running:
            await self.app.workers.wait_for_complete()
        await self.pilot.pause()

    async def click(self, text, below=0):
        """The first place on the screen, from this line on, that shows the text."""
        y, line = next((y, line) for y, line in enumerate(self.lines) if y >= below and text in line)
        await self.pilot.click(offset=(line.index(text), y))
        await self.pilot.pause()

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def words(self):
        return " ".join(" ".join(self.lines).replace("┃", "").split())

    @property
    def rows(self):
        return [self._name(row.item) for row in self.main.outline.rows]

    @property
    def at(self):
        return self._name(self.main.outline.item)

    def _name(self, item):
        return self.main.report.nodes[item].name if isinstance(item, int) else f"{item.label}/"


@asynccontextmanager
async def opened(report, session=None, path=None, size=(80, 24)):
    async with Explorer(report, session, path).run_test(size=size) as pilot:
        await pilot.pause()
        yield User(pilot)
