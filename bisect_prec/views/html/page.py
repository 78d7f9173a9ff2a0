"""The parts of the page that need no script: the verdict, the findings and the terms."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import PurePath
from string import Template

from ...report import Report
from ..findings import CULPRIT_LABELS, findings, place_of
from ..headline import headline
from ..links import Links
from ..marks import subject_of
from ..terms import TERMS
from .data import page_data
from .escape import escaped
from .steps import steps_section

_SCRIPTS = "items.js", "chart.js", "tree.js", "lists.js", "detail.js", "page.js"


def render_html(report: Report) -> str:
    links, style, script = Links(report), _resource("page.css"), "\n".join(map(_resource, _SCRIPTS))
    title = PurePath(report.setup.model or "model").name
    # With every < spelled as an escape, no name can end the element that holds the data.
    data = json.dumps(page_data(report, links), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(_resource("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; "
        "form-action 'none'",
        title=escaped(title),
        subject=escaped(subject_of(report)),
        version=escaped(report.setup.version),
        verdict=report.verdict,
        headline=escaped(" ".join(headline(report))),
        findings="\n".join(_findings(report, links)),
        steps=steps_section(report),
        terms="\n".join(f"<dt>{escaped(term)}</dt><dd>{escaped(meaning)}</dd>" for term, meaning in TERMS.items()),
        style=style,
        script=script,
        data=data,
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _findings(report: Report, links: Links) -> Iterator[str]:
    kinds = iter(links.kinds)
    for label, text, is_command in findings(report):
        body = f"<code>{escaped(text)}</code>" if is_command or label.strip() == "code" else escaped(text)
        style = "main" if label[:1].isupper() else "minor"
        if label.startswith("Fault"):
            body, style = _with_links(body, next(kinds), report), "main red"
        elif label in CULPRIT_LABELS.values() and report.culprit:
            body, style = _with_links(body, [links.index[report.culprit.node]], report), "main red"
        yield f'<dt class="{style}">{escaped(label)}</dt><dd>{body}</dd>'


def _with_links(body: str, nodes: Sequence[int], report: Report) -> str:
    """Repeats are folded under their sentence."""
    first = f'<button data-node="{nodes[0]}">{body}</button>'
    if not nodes[1:]:
        return first
    repeats = "".join(
        f'<li><button data-node="{index}">{escaped(place_of(replace(report.nodes[index], source=None)))}</button></li>'
        for index in nodes
    )
    return f"{first}<details><summary>All {len(nodes):,}</summary><ol>{repeats}</ol></details>"
