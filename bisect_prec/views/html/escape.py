"""Text from a model, as HTML."""

import html

from ...base.phrases import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))
