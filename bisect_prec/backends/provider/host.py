"""Sessions on a provider. They live in a child process, so that a crash is survived."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from ...base.child import Child, Crashed, Raised
from ...errors import CannotProbe, InputError, NodeError
from ...graph.declared import as_fed
from ...graph.evaluate import Engine, Fusing, Iteration
from ...graph.export import Exported, bytes_of
from ...graph.load import is_text
from ...graph.model import Graph, Model, Node, Values
from ...graph.runtime.sessions import reason_of
from . import served
from .deployment import Deployment

Source = Exported | Path
_numbers = itertools.count()


class Placed(NamedTuple):
    node: str
    op: str
    provider: str


class Hosted:
    """A session that opens when it first runs, and again if the child has closed it or has crashed since."""

    def __init__(self, child: Child, deployment: Deployment, source: Callable[[], Source]) -> None:
        self._child, self._deployment, self._source, self._number = child, deployment, source, next(_numbers)
        self.placed: list[Placed] = []
        self.ignored_options: list[str] = []
        """Both are known once it has opened."""

    def run(self, feeds: Values) -> Values:
        """Raises CannotProbe if the model does not load, and Raised if it raises in the run or crashes at any time."""
        while (outputs := self._child.call(served.run_session, self._number, feeds)) is None:
            self.open()
        return dict(outputs)

    def optimized(self) -> tuple[list[str], onnx.GraphProto]:
        """The optimisers that ran, and the graph that they left. Either may be unknown, and so empty."""
        try:
            names, content = self._child.call(served.optimized, asdict(self._deployment), *_parts(self._source()))
        except (Crashed, CannotProbe):
            names, content = [], b""
        return names, onnx.ModelProto.FromString(content).graph

    def open(self) -> None:
        source, job = self._source(), asdict(self._deployment)
        try:
            placed, ignored = self._child.call(served.open_session, self._number, job, *_parts(source), _size(source))
        except Crashed:
            raise
        except Raised as error:
            if str(error).startswith(served.NOT_STARTED):
                raise InputError(
                    f"{self._deployment.provider} is installed but {error}. Check its drivers, libraries and options."
                ) from error
            raise CannotProbe(reason_of(error)) from error
        self.placed, self.ignored_options = [Placed(*each) for each in placed], ignored


def _parts(source: Source) -> tuple[Any, Values]:
    if isinstance(source, Path):
        return source, {}
    return source.proto.SerializeToString(), {name: weight.read() for name, weight in source.held.items()}


def _size(source: Source) -> int:
    if isinstance(source, Exported):
        return sum(map(bytes_of, source.held.values()))
    return sum(file.stat().st_size for file in source.parent.iterdir() if file.name.startswith(source.name))


def refusal_of_the_checker(child: Child, path: Path) -> str | None:
    """The reason, if onnx's full checker refuses the file."""
    try:
        child.call(served.check, path)
    except Raised as error:
        return reason_of(error)
    return None


def close_sessions(child: Child) -> None:
    """Frees their memory. Each opens again if it is needed."""
    child.call(served.close_sessions)


def timings(child: Child, deployment: Deployment, sources: Sequence[Source], calls: Sequence[Values]) -> list[Any]:
    return list(child.call(served.timings, asdict(deployment), [_parts(source) for source in sources], calls))


@dataclass(frozen=True)
class AsFile(Fusing):
    """Runs another file with the same interface in the place of the whole model."""

    session: Callable[[Model], Hosted]
    """For the model, or for a part that a program runs by itself."""

    def __call__(self, node: Node) -> Engine:
        raise NotImplementedError

    def takes(self, node: Node) -> bool:
        return True

    def run(self, model: Model, region: Graph, values: Values, iteration: Iteration) -> Values:
        try:
            return self.session(model).run(as_fed(values, model))
        except (Raised, CannotProbe) as error:
            raise blaming_a_node(error, region) from error


def blaming_a_node(error: Exception, region: Graph) -> NodeError:
    """The one that onnxruntime names, or else the last."""
    named = re.search(r"Name:'(.*?)' Status Message", str(error))
    nodes = (each for node in region.nodes for each in node.walk() if named and each.name == named[1])
    node = next(nodes, region.nodes[-1])
    return NodeError(node.name, node.op, reason_of(error))


def file_of(model: Model) -> Path | None:
    """The user's own, unless onnxruntime cannot read it, or its data lies behind links."""
    path = model.path
    return path if path and not is_text(path) and not (path.is_symlink() and len(model.files) > 1) else None
