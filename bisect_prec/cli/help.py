"""--help, with the flags grouped by purpose."""

from typing import Any

from typer.core import TyperCommand

from ..settings import FLAGS, flag_of

_SAVED = "all tui json html repro save-reference save-symptoms save-tensors only".split()
_GROUP_OF = {flag_of(name): flag.group for name, flag in FLAGS.items()}
_GROUP_OF |= {f"--{name}": "What is shown and saved" for name in _SAVED}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """A command's own flags come first."""
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *_GROUP_OF.values())
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((parameter.metavar or record[0], record[1]))
                else:
                    sections[_GROUP_OF.get(parameter.opts[0], "Options")].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
