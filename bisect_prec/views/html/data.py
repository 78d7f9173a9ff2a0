"""What the page's scripts build the chart, the tree, the lists and the details from. It is worded as for the TUI."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...base.phrases import number, percent, printable
from ...report import NodeResult, Report
from ...report.grouping import Group, short_name, tree_of
from .. import shares
from ..details import PROBES_EXPLAINED, ULP_LABELS, Details, gauge_of, is_sampled, probe_result
from ..findings import Paragraph
from ..links import Links
from ..marks import (
    BARS,
    culprit_word,
    drift_of,
    drift_style,
    error_cell,
    error_text,
    grid_error,
    handed_on,
    has_shares,
    is_one_fault,
    limit_of,
    main_loss,
    news_of_a_crossing,
    share_cell,
    share_of,
    strip,
    tree_title,
    worst,
    worst_grids,
)
from ..profile import NO_INTERMEDIATES, decades
from ..terms import TERMS

_STRIP = 16


def page_data(report: Report, links: Links) -> dict[str, Any]:
    details, crossing = Details(report), news_of_a_crossing(report)
    root = tree_of(report)
    return {
        "nodes": [_node(index, report, details, links) for index in range(len(report.nodes))],
        "root": _module(root, report, details),
        "start": links.start,
        "culprit": links.index[report.culprit.node] if report.culprit else None,
        "crossing": links.index[crossing.node] if crossing else None,
        "faults": [index for kind in links.kinds for index in kind],
        "crossings": links.crossings,
        "culpritWord": culprit_word(report),
        "treeTitle": tree_title(report),
        "hasShares": has_shares(report),
        "chart": _chart(report),
        "shares": {
            "about": shares.about_shares(report),
            "order": shares.first_order(report),
            "nodes": [_entry(entry) for entry in shares.node_entries(report)],
            "modules": [_entry(entry) for entry in shares.module_entries(report, root)],
        },
        "grids": _grids(report),
        "probes": {
            "about": PROBES_EXPLAINED,
            "rows": [
                {"node": links.index[probe.node], "verdict": probe.verdict, "result": printable(probe_result(probe))}
                for probe in report.probes
            ],
        },
        "bins": ULP_LABELS,
        "terms": TERMS,
    }


def _size(value: float | None) -> float | str | None:
    """JSON has no infinity. JavaScript's Number reads this spelling."""
    return None if value is None else float(f"{value:.6g}") if math.isfinite(value) else "Infinity"


def _chart(report: Report) -> dict[str, Any]:
    (down, _), limit = decades(report), limit_of(report)
    largest = max((error for error in map(drift_of, report.nodes) if error and error < math.inf), default=0)
    lowest = round(math.log10(limit)) - down
    highest = math.ceil(max(math.log10(min(largest, 1e3) or limit), math.log10(limit) + math.log10(2)))
    return {
        "errors": [_size(drift_of(node)) for node in report.nodes],
        "limit": limit,
        "limitText": error_text(limit),
        "powers": [*range(lowest, highest + 1)],
        "ticks": {power: error_text(float(f"1e{power}")) for power in range(lowest, highest + 1)},
        "ifEmpty": NO_INTERMEDIATES,
    }


def _node(index: int, report: Report, details: Details, links: Links) -> dict[str, Any]:
    node = report.nodes[index]
    content = {
        "name": printable(node.name),
        "label": printable(short_name(node)),
        "op": printable(node.op),
        "module": printable("/".join(node.module)),
        "tensor": printable(node.tensor or ""),
        "format": printable(node.format or ""),
        "keywords": links.keywords[index],
        "mark": details.marks.get(node.name),
        "facts": _pairs(details.of_node(node)),
        "gauge": gauge_of(node),
        "ulps": node.ulps,
        "sampled": is_sampled(node),
        "reads": links.producers[index],
        "feeds": links.consumers[index],
        **_figures([node], report),
    }
    return {key: value for key, value in content.items() if value or key in ("name", "label", "op")}


def _module(group: Group, report: Report, details: Details) -> dict[str, Any]:
    nodes = [report.nodes[index] for index in group.members]
    return {
        "name": printable(group.name),
        "label": printable(group.label),
        "count": len(nodes),
        "span": group.members[:1] + group.members[-1:],
        "hides": details.hidden_mark(nodes),
        "facts": _pairs(details.of_module(group.name, nodes)),
        "adds": details.leaders(group.members),
        "children": [_module(each, report, details) if isinstance(each, Group) else each for each in group.children],
        **_figures(nodes, report),
    }


def _figures(nodes: Sequence[NodeResult], report: Report) -> dict[str, Any]:
    error, bars = handed_on(nodes), strip(nodes, _STRIP, report)
    return {
        "share": share_cell(nodes, report),
        "part": 0 if is_one_fault(nodes, report) else round(share_of(nodes), 3),
        "error": error_cell(nodes),
        "colour": drift_style(error, report),
        "local": error_text(worst(node.local for node in nodes)),
        "strip": [(BARS.find(bars.plain[span.start]) + 1, span.style) for span in bars.spans],
    }


def _entry(entry: shares.Entry) -> dict[str, Any]:
    return {
        **({"module": printable(entry.name)} if isinstance(entry.item, Group) else {"node": entry.item}),
        "effect": entry.effect_text,
        "basis": entry.basis,
        "sizes": {order: _size(shares.ORDERS[order](entry)) for order in ("share", "effect", "error")},
    }


def _grids(report: Report) -> list[dict[str, Any]]:
    owners = {fit.tensor: index for index, node in enumerate(report.nodes) for fit in node.quantization}
    return [
        {
            "node": owners[fit.tensor],
            "tensor": printable(fit.tensor),
            "about": f"values {number(fit.true_low)} to {number(fit.true_high)}; "
            f"codes cover {number(fit.low)} to {number(fit.high)}",
            "step": number(fit.step, 2),
            "clipped": percent(fit.clipped),
            "error": grid_error(fit),
            "from": main_loss(fit),
            "sizes": {
                "step": _size(fit.step),
                "clipped": _size(fit.clipped),
                "error": _size(-max(min(fit.sqnr, 1e3), -1e3)),
            },
        }
        for fit in worst_grids(report)
    ]


def _pairs(paragraphs: Iterable[Paragraph]) -> list[tuple[str, str]]:
    return [(paragraph.label, printable(paragraph.text)) for paragraph in paragraphs]
