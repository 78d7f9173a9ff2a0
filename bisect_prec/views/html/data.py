"""What the page's script builds the tree and the details from. All wording is done here, as for the TUI."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from ...grouping import Group, group_nodes, short_name
from ...phrases import printable
from ...report import NodeResult, Report
from .. import details
from ..findings import Paragraph
from ..links import Links
from ..marks import error_text, marks_of, ratio_style, worst


def page_data(report: Report, links: Links) -> dict[str, Any]:
    marks = marks_of(report)
    nodes = [
        {
            "name": printable(node.name),
            "label": printable(short_name(node)),
            "op": printable(node.op),
            "module": printable("/".join(node.module)),
            "mark": marks.get(node.name),
            "facts": _pairs(details.node_facts(node, report)),
            "gauge": details.gauge_of(node),
            "ulps": node.ulps,
            "sampled": details.is_sampled(node),
            "reads": links.producers[index],
            "feeds": links.consumers[index],
            **_figures([node]),
        }
        for index, node in enumerate(report.nodes)
    ]
    return {
        "nodes": [{key: value for key, value in node.items() if value} for node in nodes],
        "root": _module(group_nodes(report.nodes, PurePath(report.setup.model or "model").stem), report),
        "start": links.start,
        "crossings": links.crossings,
        "bins": details.ULP_LABELS,
    }


def _module(group: Group, report: Report) -> dict[str, Any]:
    nodes = [report.nodes[index] for index in group.members]
    return {
        "name": printable(group.name or group.label),
        "label": printable(group.label),
        "count": len(nodes),
        "span": group.members[:1] + group.members[-1:],
        "facts": _pairs(details.module_facts(group.name, nodes, report)),
        "adds": details.largest_local(group.members, report),
        "children": [_module(child, report) if isinstance(child, Group) else child for child in group.children],
        **_figures(nodes),
    }


def _figures(nodes: Sequence[NodeResult]) -> dict[str, str]:
    return {
        "total": error_text(worst(node.total for node in nodes)),
        "local": error_text(worst(node.local for node in nodes)),
        "colour": ratio_style(worst(node.ratio for node in nodes)),
    }


def _pairs(paragraphs: Iterable[Paragraph]) -> list[tuple[str, str]]:
    return [(paragraph.label, printable(paragraph.text)) for paragraph in paragraphs]
