"""Ways to get from one node of a report to another. Nodes are given by their place in the order."""

from functools import cached_property

from ..phrases import printable
from ..report import Report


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
    def start(self) -> int | None:
        """Where a view opens: at the main finding, or else at the node nearest to its tolerance."""
        report = self._report
        for finding in report.culprit, report.comparison, report.first_crossing:
            if finding and finding.node in self.index:
                return self.index[finding.node]
        return max(range(len(self._nodes)), key=lambda index: self._nodes[index].ratio or 0, default=None)

    def worst_input(self, index: int) -> int | None:
        """The producer with the largest total error, if any has one."""
        wrong = [producer for producer in self.producers[index] if self._nodes[producer].total]
        return max(wrong, key=lambda producer: self._nodes[producer].total or 0, default=None)

    @cached_property
    def keywords(self) -> list[str]:
        """What a search looks through for each node."""
        parts = ((n.name, n.op, "/".join(n.module), n.source or "", n.tensor or "") for n in self._nodes)
        return [printable(" ".join(words)).lower() for words in parts]

    def search(self, query: str) -> list[int]:
        """The nodes that match every word, in order, but with one of exactly that name first."""
        words = query.lower().split()
        found = [index for index, text in enumerate(self.keywords) if all(word in text for word in words)]
        return sorted(found, key=lambda index: self._nodes[index].name != query)
