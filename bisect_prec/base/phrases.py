"""Numbers and names as the messages show them."""

import math
import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal


def number(value: float | str, digits: int = 3) -> str:
    """Such as 0.0312, 169,991 or 6.1e-5."""
    if isinstance(value, str):
        return value
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(float(value))
    if 1000 <= abs(value) < 1e10 and (abs(value) >= 10 ** (digits - 1) or value == round(value)):
        return f"{value:,.0f}"
    if value and not 1e-3 <= abs(value) < 1e10:
        return _scientific(value, digits)
    return f"{value or 0:,.{max(digits, len(f'{abs(value):.0f}'))}g}"


def _scientific(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.') if '.' in mantissa else mantissa}e{int(exponent)}"


def told_apart(a: float | str, b: float | str) -> tuple[str, str]:
    """Two numbers with enough digits to show how they differ."""
    if isinstance(a, str) or isinstance(b, str):
        return number(a, 6), number(b, 6)
    digits = next((d for d in range(3, 17) if number(a, d) != number(b, d)), 3)
    return number(a, digits + 1), number(b, digits + 1)


def instead_of(got: float | str, right: float | str) -> str:
    return "{} where {} is right".format(*told_apart(got, right))


def percent(share: float) -> str:
    if 0.99 < share < 1:
        return "over 99%"
    return f"{number(100 * share, 2)}%"


def relative(error: float, room: int = 11) -> str:
    """A relative error, always in percent: 108%, 0.00017% or, where that needs more room than there is, 1.7e-4%."""
    if not 0 < (share := 100 * error) < math.inf:
        return number(share)
    in_full = number(share, 2) if share >= 1e-3 else f"{Decimal(f'{share:.1e}'):f}"
    forms = in_full, _scientific(share, 2), _scientific(share, 1)
    return f"{next((form for form in forms if len(form) < room), forms[-1])}%"


def megabytes(size: int) -> str:
    """Rounded up, to three digits or more, so that --max-size with this number admits the file."""
    places = min(max(9 - len(str(size)), 1), 6)
    unit = 10 ** (6 - places)
    return f"{-(-size // unit) * unit / 1e6:.{places}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(names: Sequence[object], most: int = 4) -> str:
    rest = len(names) - most
    return ", ".join(map(str, names[:most])) + (f" and {rest:,} more" if rest > 0 else "")


def shape_text(shape: tuple[object, ...]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def rounded_up(value: float) -> float:
    """The next number above with two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / unit) + 1) * unit:.2g}")


def printable(text: str) -> str:
    """Text from a model or a file, with control and direction characters spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c)[0] == "C" or c in "\u2028\u2029" else c for c in text)


def command(words: Iterable[str]) -> str:
    """As this system's shell reads them back."""
    return " ".join(map(quoted_for_cmd if os.name == "nt" else shlex.quote, words))


def quoted_for_cmd(word: str) -> str:
    """cmd.exe knows only double quotes, and expands %NAME% even inside them."""
    if re.fullmatch(r"[\w@+=:,./\\-]+", word):
        return word
    parts = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", part) for part in word.split("%"))
    return "^%".join(f'"{part}"' for part in parts)
