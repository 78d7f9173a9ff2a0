"""Every key of the main screen, once: for the bindings and for the help."""

from typing import NamedTuple

from textual.binding import Binding, BindingType

PANES = ("Detail", "Heat map", "Probes", "Findings", "What-if", "Shares", "Steps")


class Keys(NamedTuple):
    shown: str
    help: str
    actions: dict[str, str]
    """By the keys' names in Textual."""


SECTIONS = {
    "Move": (
        Keys("j k ↓ ↑", "down, up", {"j,down": "move(1)", "k,up": "move(-1)"}),
        Keys("h l ← →", "close, open", {"h,left": "step_out", "l,right": "step_in", "enter,space": "fold"}),
        Keys("PgDn PgUp", "a page down, up", {"pagedown,ctrl+f": "page(1)", "pageup,ctrl+b": "page(-1)"}),
        Keys("g G", "top, bottom", {"g,home": "end(-1)", "G,end": "end(1)"}),
        Keys("/ n N", "search; next, previous", {"slash": "search", "n": "match(1)", "N": "match(-1)"}),
    ),
    "Follow the error": (
        Keys("c f", "culprit, first crossing", {"c": "culprit", "f": "first_crossing"}),
        Keys("F", "next kind of fault", {"F": "kind"}),
        Keys("} {", "next, previous fault", {"right_curly_bracket": "fault(1)", "left_curly_bracket": "fault(-1)"}),
        Keys("> <", "down, up the shares", {"greater_than_sign": "share(1)", "less_than_sign": "share(-1)"}),
        Keys(
            "] [",
            "next, previous crossing",
            {"right_square_bracket": "crossing(1)", "left_square_bracket": "crossing(-1)"},
        ),
        Keys("i o", "producers, consumers", {"i": "producers", "o": "consumers"}),
        Keys("u", "up to the worst input", {"u": "upstream"}),
        Keys("p P", "next, previous probe", {"p": "probe(1)", "P": "probe(-1)"}),
        Keys("b", "back from a jump", {"b,backspace": "back"}),
    ),
    "View": (
        Keys(
            "1-7 Tab",
            "choose a pane",
            {"tab": "next_pane(1)", "shift+tab": "next_pane(-1)"}
            | {str(i + 1): f"pane({i})" for i in range(len(PANES))},
        ),
        Keys("J K z", "scroll it, enlarge it", {"J,shift+down": "read(1)", "K,shift+up": "read(-1)", "z": "zoom"}),
        Keys("x y", "the heat map's axes", {"x": "axis(1)", "y": "axis(0)"}),
        Keys("s S", "sort the tree, the shares", {"s": "sort", "S": "sort_shares"}),
        Keys("v", "shares of nodes or modules", {"v": "switch_shares"}),
        Keys(".", "hide quiet nodes", {"full_stop": "quiet"}),
        Keys("? q", "help, quit", {"question_mark": "help", "q": "app.quit"}),
    ),
    "With the model": (
        Keys("m M", "mark as wide, clear all", {"m": "mark", "M": "unmark_all"}),
        Keys("w", "what if the marks are wide?", {"w": "what_if"}),
        Keys("e", "export the marks as a model", {"e": "export"}),
        Keys("r R", "save a repro; without shrinking", {"r": "repro", "R": "repro(False)"}),
        Keys("t", "change the tolerance", {"t": "tolerance"}),
        Keys("Esc", "cancel the running job", {"escape": "cancel"}),
    ),
}

BINDINGS: list[BindingType] = [
    Binding(names, action)
    for section in SECTIONS.values()
    for keys in section
    for names, action in keys.actions.items()
]

# The footer shows as many as fit: key, word and action.
HINTS = (
    ("?", "help", "help"),
    ("q", "quit", "app.quit"),
    ("/", "search", "search"),
    ("c", "culprit", "culprit"),
    ("}", "fault", "fault(1)"),
    (">", "shares", "share(1)"),
    ("m", "mark", "mark"),
    ("w", "what-if", "what_if"),
    ("r", "repro", "repro"),
    ("z", "zoom", "zoom"),
    ("]", "crossing", "crossing(1)"),
    ("u", "upstream", "upstream"),
    ("s", "sort", "sort"),
    (".", "hide quiet", "quiet"),
    ("t", "tolerance", "tolerance"),
    ("e", "export", "export"),
)
