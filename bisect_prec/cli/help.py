"""--help, with the flags grouped by purpose."""

from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "What runs": "precision target accumulate calibration deployed provider provider-option opt-level against",
    "What passes": "truth reference rtol atol metric judge unordered mask strict",
    "In steps": "state steps decode prompt",
    "Data": "seed input-shapes val-range batch-size scheduler",
    "The search": "exhaustive rank budget",
    "What is shown and saved": "all tui json html repro save-reference save-symptoms save-tensors only",
    "Your own operators, and limits": "plugin custom-ops max-elements max-iterations max-depth",
}
_GROUP_OF = {f"--{flag}": title for title, flags in _GROUPS.items() for flag in flags.split()}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """A command's own flags come first."""
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_GROUPS)}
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
