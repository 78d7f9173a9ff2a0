"""The parts of the page that need no script: the verdict, the findings, the plot and the probes."""

import base64
import hashlib
import html
import json
import math
from collections.abc import Iterator
from importlib import resources
from pathlib import PurePath
from string import Template

from ...phrases import number, printable
from ...report import Report
from ..details import PROBES_EXPLAINED, against_tolerance, probe_result
from ..findings import findings, headline
from ..links import Links
from ..marks import ratio_style
from ..profile import NO_INTERMEDIATES, decades, worst_per_column
from .data import page_data

# The plot, in the units of its view box.
_AXIS, _WIDTH, _TOP, _HEIGHT, _FOOT = 70, 1100, 10, 150, 36
_MOST_BARS = 550


def render_html(report: Report) -> str:
    links, style, script = Links(report), _resource("page.css"), _resource("page.js")
    title = PurePath(report.setup.model or "model").name
    # With every < spelled as an escape, no name can end the element that holds the data.
    data = json.dumps(page_data(report, links), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(_resource("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; "
        "form-action 'none'",
        title=_text(title),
        subject=_text(report.setup.subject),
        version=_text(report.setup.version),
        verdict=report.verdict,
        headline=_text(" ".join(headline(report))),
        findings="\n".join(_findings(report)),
        plot="\n".join(_plot(report, links)),
        probes="\n".join(_probes(report, links)),
        style=style,
        script=script,
        data=data,
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _findings(report: Report) -> Iterator[str]:
    for label, text, is_command in findings(report):
        body = f"<code>{_text(text)}</code>" if is_command or label.strip() == "code" else _text(text)
        yield f'<dt class="{"main" if label[:1].isupper() else "minor"}">{_text(label)}</dt><dd>{body}</dd>'


def _plot(report: Report, links: Links) -> Iterator[str]:
    nodes = report.nodes
    if all(node.ratio is None for node in nodes):
        yield f'<p class="dim">{NO_INTERMEDIATES}</p>'
        return
    down, up = decades(nodes)
    foot = _TOP + _HEIGHT

    def y_of(ratio: float) -> float:
        return _TOP + _HEIGHT * (up - min(max(math.log10(ratio), -down), up)) / (down + up)

    yield (
        f'<svg viewBox="0 0 {_AXIS + _WIDTH} {foot + _FOOT}" role="img" '
        'aria-label="The error of each node over its tolerance, on a log scale">'
    )
    bars = worst_per_column(nodes, min(len(nodes), _MOST_BARS))
    width = _WIDTH / len(bars)
    for column, index in enumerate(bars):
        node, x = nodes[index], _AXIS + column * width
        top = min(y_of(node.ratio), foot - 1) if node.ratio and node.ratio > 0 else foot
        yield (
            f'<g data-node="{index}"><title>{_text(node.name)}: {against_tolerance(node.ratio)}</title>'
            f'<rect class="target" x="{x:.2f}" y="{_TOP}" width="{width:.2f}" height="{_HEIGHT}"/>'
            f'<rect class="{ratio_style(node.ratio)}" x="{x:.2f}" y="{top:.1f}" width="{width:.2f}" '
            f'height="{foot - top:.1f}"/></g>'
        )
    yield f'<rect id="cursor" y="{_TOP}" height="{_HEIGHT}" data-left="{_AXIS}" data-width="{_WIDTH}"/>'
    for power in range(-down, up + 1):
        y, label = y_of(10.0**power), f"{number(10.0**power)}x" if power else "tolerance"
        yield f'<line class="{"rule" if power else "tolerance"}" x1="{_AXIS}" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text class="dim" x="{_AXIS - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
    found = ((report.culprit, "▲", "culprit", "red"), (report.first_crossing, "△", "first crossing", "yellow"))
    for row, (finding, marker, label, colour) in enumerate(found):
        if finding:
            index = links.index[finding.node]
            x, y = _AXIS + _WIDTH * (index + 0.5) / len(nodes), foot + 14 + 16 * row
            side, offset = ("start", 10) if x < _WIDTH / 2 else ("end", -10)
            yield (
                f'<g data-node="{index}" class="{colour}"><text x="{x:.1f}" y="{y}" text-anchor="middle">{marker}'
                f'</text><text x="{x + offset:.1f}" y="{y}" text-anchor="{side}">{label}</text></g>'
            )
    yield "</svg>"


def _probes(report: Report, links: Links) -> Iterator[str]:
    if not report.probes:
        return
    yield f'<section id="probes"><h2>Probes</h2><p class="dim">{PROBES_EXPLAINED}</p><table>'
    yield "<tr><th>#</th><th>Verdict</th><th>Outputs</th><th>Place</th><th>Up to</th></tr>"
    for count, probe in enumerate(report.probes, 1):
        yield (
            f'<tr><td>{count}</td><td class="{probe.verdict}">{probe.verdict}</td><td>{_text(probe_result(probe))}</td>'
            f'<td>{probe.index}</td><td><button data-node="{links.index[probe.node]}">{_text(probe.node)}</button>'
            "</td></tr>"
        )
    yield "</table></section>"
