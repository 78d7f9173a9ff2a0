"""A stream: each sample is a step, and some outputs are the next step's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..graph.model import Values
from .stepped import Stepped


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Stepped):
    """The feeds hold the first state, and each other input's samples, which repeat."""

    fed_back: Mapping[str, str]

    @property
    def states(self) -> Mapping[str, str]:
        return self.fed_back

    def inputs(self, feeds: Values, step: int) -> Values:
        samples = ((name, x) for name, x in feeds.items() if name not in self.states)
        return {name: x[step % len(x), ...] if isinstance(x, np.ndarray) else x[step % len(x)] for name, x in samples}
