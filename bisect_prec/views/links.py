"""Ways to get from one node of a report to another. Nodes are given by their place in the order."""

from functools import cached_property

from ..base.phrases import printable
from ..report import NodeResult, Report
from .marks import drift_of, has_shares, kinds_of, marks_of, news_of_a_crossing


class Links:
    def __init__(self, report: Report) -> None:
        self._report, self._nodes = report, report.nodes
        self.index = {node.name: index for index, node in enumerate(report.nodes)}
        self.producers = [[self.index[name] for name in node.producers] for node in report.nodes]
        self.consumers: list[list[int]] = [[] for _ in report.nodes]
        for index, producers in enumerate(self.producers):
            for producer in producers:
                self.consumers[producer].append(index)

    @cached_property
    def crossings(self) -> list[int]:
        """The nodes at which the error leaves the tolerance. Those that only stay outside it are left out."""
        first = self._report.first_crossing
        return [
            index
            for index, node in enumerate(self._nodes)
            if (first and first.node == node.name)
            or (node.crosses and not any(self._nodes[producer].crosses for producer in self.producers[index]))
        ]

    @cached_property
    def kinds(self) -> list[list[int]]:
        return [[self.index[fault.node] for fault in kind] for kind in kinds_of(self._report)]

    @cached_property
    def start(self) -> int | None:
        """Where a view opens: at the main finding, or else at the largest share or error."""
        report = self._report
        for finding in report.culprit, report.comparison, news_of_a_crossing(report):
            if finding and finding.node in self.index:
                return self.index[finding.node]
        is_shared = has_shares(report)
        sizes = [(node.share if is_shared else drift_of(node)) or 0 for node in self._nodes]
        return max(range(len(sizes)), key=sizes.__getitem__, default=None)

    def worst_input(self, index: int) -> int | None:
        """The producer with the largest error, if any has one."""
        errors = {producer: drift_of(self._nodes[producer]) or 0 for producer in self.producers[index]}
        return max(filter(errors.__getitem__, errors), key=errors.__getitem__, default=None)

    @cached_property
    def keywords(self) -> list[str]:
        """What a search looks through for each node."""
        report, marks = self._report, marks_of(self._report)
        # A cause may name a weight that the node reads only through others.
        causes = {fault.node: fault.evidence for fault in (report.culprit, *report.faults) if fault}

        def words(node: NodeResult) -> tuple[str | None, ...]:
            tensors = node.tensor, *node.weights, *(fit.tensor for fit in node.quantization)
            origin = "/".join(node.module), node.source, node.code
            return node.name, node.op, *origin, *tensors, marks.get(node.name), causes.get(node.name)

        return [printable(" ".join(filter(None, words(node)))).lower() for node in self._nodes]

    def search(self, query: str) -> list[int]:
        """The nodes that match every word. One of that name comes first, then the one that makes that tensor."""
        query = query.strip()
        words = query.lower().split()

        def distance(index: int) -> tuple[bool, ...]:
            node = self._nodes[index]
            return node.name != query, node.tensor != query, node.name.lower() != query.lower(), query not in node.name

        return sorted((i for i, text in enumerate(self.keywords) if all(word in text for word in words)), key=distance)
