"""--help, with the flags grouped by purpose."""

from collections.abc import Callable
from typing import Any

import click

from ..settings import FLAGS, flag_of

_SAVED = "all tui json html repro save-reference save-symptoms save-tensors only".split()
_GROUP_OF = {flag_of(name): flag.group for name, flag in FLAGS.items()}
_GROUP_OF |= {f"--{name}": "What is shown and saved" for name in _SAVED}


class Described(click.Argument):
    def __init__(self, *names: Any, described: str, **options: Any) -> None:
        super().__init__(*names, **options)
        self.described = described


class GroupedHelp(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """A command's own flags come first."""
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *_GROUP_OF.values())
        }
        for parameter in self.get_params(ctx):
            if isinstance(parameter, Described):
                sections["Arguments"].append((parameter.human_readable_name, parameter.described))
            elif record := parameter.get_help_record(ctx):
                sections[_GROUP_OF.get(parameter.opts[0], "Options")].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)


def command(function: Callable[..., None]) -> click.Command:
    context = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    return click.command(cls=GroupedHelp, no_args_is_help=True, context_settings=context)(function)
