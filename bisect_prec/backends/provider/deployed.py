"""The model in one optimised onnxruntime session, and its prefixes in sessions of their own."""

import json
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...base.numerics.formats import FLOAT32, is_float
from ...base.phrases import counted, listed
from ...base.search.subset import minimize
from ...errors import CannotProbe, InputError, NodeError
from ...graph.evaluate import Run
from ...graph.export import Exported, export
from ...graph.load import is_text
from ...graph.model import Graph, Node, Value, Values
from ...graph.roles import is_random
from ...graph.runtime.sessions import reason_of
from ..backend import Ability, Backend
from .deployment import CPU, OPTIMIZERS
from .rehearsal import rehearse

# DirectML allows one run of a session at a time, and a second thread gains nothing on one device.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Deployed(Backend):
    """Each prefix's only outputs are the tensors live at its cut, so that fusions inside it survive."""

    can: ClassVar[frozenset[Ability]] = frozenset({"prefixes", "optimizers"})

    @cached_property
    def _random(self) -> list[Node]:
        return [node for node in self.model.graph.nodes if is_random(node)]

    def run_prefix(self, run: Run, stop: int) -> Run:
        """Always from the inputs: a session that began at an earlier cut would be optimised differently."""
        feeds = run.feeds
        graph = self.prefix(stop, feeds)
        values = {name: feeds[name] for name in self._live(stop) if name in feeds}
        if graph.outputs:
            feeds = feeds | self._draws(run, stop)
            is_whole = stop == len(self.model.graph.nodes) and not feeds.keys() & self.model.overridable
            self._rehearse(run)
            session = self._whole if is_whole else self.deployment.open(self.exported(graph))
            try:
                with nullcontext() if self.deployment.provider == CPU else _ONE_AT_A_TIME:
                    results = session.run(self._fetches(graph), self._session_feeds(session, feeds))
            except Exception as error:
                last = self.model.graph.nodes[stop - 1]
                raise NodeError(last.name, last.op, reason_of(error)) from error
            values.update(zip(graph.outputs, results, strict=True))
        return Run(
            self.model,
            values | {name: feeds[name] for name in self._live(stop) if name in feeds},
            stop,
            run.usual_trips,
            run.feeds,
        )

    def _rehearse(self, run: Run) -> None:
        """Once, and only for the model as the user deploys it."""
        if self.optimizers or self.deployment.disabled:
            return
        self.optimizers.update(dict.fromkeys(OPTIMIZERS))
        with tempfile.TemporaryDirectory() as folder:
            source, path = self._whole_source(), Path(folder, "model.onnx")
            if isinstance(source, Exported):
                source.save(path)
            path = source if isinstance(source, Path) else path
            given = run.feeds | self._draws(run, len(self.model.graph.nodes))
            feeds = {self._outer_name(name): self._as_fed(name, value) for name, value in given.items()}
            first = rehearse(self.deployment, path, feeds)
            self.optimizers.update(dict.fromkeys(first.optimizers))

            def survives(disabled: Sequence[str]) -> bool:
                return not rehearse(replace(self.deployment, disabled=tuple(disabled)), path, feeds).crash

            if first.crash:
                names = list(self.optimizers)
                self.optimizers.clear()
                cure = minimize(names, survives) if survives(names) else None
                advice = f"It does not with disabled_optimizers={cure}." if cure else "Try a lower --opt-level."
                raise InputError(f"onnxruntime crashes on this model (exit status {first.crash}). {advice}")

    def _live(self, stop: int) -> list[str]:
        graph = self.model.graph
        return list(dict.fromkeys((*(name for node in graph.nodes[stop:] for name in node.reads), *graph.outputs)))

    def prefix(self, stop: int, feeds: Values | None = None) -> Graph:
        """Random nodes are left out: their outputs are fed, so that every run shares one draw."""
        nodes = [node for node in self.model.graph.nodes[:stop] if node not in self._random]
        made = {name for node in nodes for name in node.outputs}
        drawn = [name for node in self._random if self.model.position[node] < stop for name in node.outputs if name]
        given = [name for name in self.model.overridable if name in (feeds or ())]
        return Graph(
            nodes, [*self.model.graph.inputs, *given, *drawn], [name for name in self._live(stop) if name in made]
        )

    def _draws(self, run: Run, stop: int) -> Values:
        ends = [self.model.position[node] + 1 for node in self._random if self.model.position[node] < stop]
        steps = Run(self.model, dict(run.feeds)).steps(lambda node: self.emulation.reference, max(ends, default=0))
        drawn = (step for step in steps if step.node in self._random)
        return {
            name: value for step in drawn for name, value in zip(step.node.outputs, step.outputs, strict=True) if name
        }

    def exported(self, graph: Graph) -> Exported:
        types = {name: helper.make_tensor_type_proto(self.model.types[name], None) for name in graph.inputs}
        exported = export(self.model, graph, types | self.model.declared)
        # numpy cannot hand bfloat16 to a session, or take it back.
        proto = exported.proto.graph
        for value in (*proto.input, *proto.output):
            if self.model.types[value.name] == TensorProto.BFLOAT16:
                inner, value.name = value.name, _carrier(value.name)
                value.type.tensor_type.elem_type = TensorProto.FLOAT
                ends, to = (
                    ((value.name, inner), TensorProto.BFLOAT16)
                    if inner in graph.inputs
                    else ((inner, value.name), TensorProto.FLOAT)
                )
                proto.node.append(helper.make_node("Cast", ends[:1], ends[1:], to=to))
        return exported

    def _fetches(self, graph: Graph) -> list[str]:
        return [self._outer_name(name) for name in graph.outputs]

    def _outer_name(self, name: str) -> str:
        return _carrier(name) if self.model.types[name] == TensorProto.BFLOAT16 else name

    def _session_feeds(self, session: Any, feeds: Values) -> Values:
        wanted = {value.name for value in session.get_inputs()}
        converted = {self._outer_name(name): self._as_fed(name, value) for name, value in feeds.items()}
        return {name: value for name, value in converted.items() if name in wanted}

    @np.errstate(over="ignore")
    def _as_fed(self, name: str, value: Value) -> Value:
        if not is_float(value):
            return value
        dtype = helper.tensor_dtype_to_np_dtype(self.model.types[name])
        return value.astype(np.float32 if self._outer_name(name) != name else dtype, copy=False)

    @cached_property
    def _whole(self) -> Any:
        try:
            return self.deployment.open(self._whole_source())
        except CannotProbe as error:
            raise InputError(f"onnxruntime cannot load the model: {error}. Try it without --deployed.") from error

    def _whole_source(self) -> Exported | Path:
        """The user's own file, unless it must be changed or its data lies behind links."""
        model = self.model
        is_plain = all(self._outer_name(name) == name for name in (*model.graph.inputs, *model.graph.outputs))
        path = model.path if is_plain and not self._random else None
        if path and not is_text(path) and not (path.is_symlink() and len(model.files) > 1):
            return path
        return self.exported(self.prefix(len(model.graph.nodes)))

    def caveats(self, start: Run) -> Iterator[str]:
        yield from super().caveats(start)
        provider, fmt = self.deployment.provider, self.facts.format
        if self.deployment.options and (ignored := self.deployment.ignored_options(self._whole)):
            yield f"{provider} does not list {listed(ignored)} among its options, so it seems to ignore that."
        if self.deployment.uses_tf32 and fmt is FLOAT32:
            yield (
                "On recent GPUs, CUDA multiplies float32 in TF32, whose noise alone can fail a sound model by "
                "float32's limits. To rule that out, add --provider-option use_tf32=0."
            )
        if provider == CPU:
            if fmt.fraction_bits < 23:
                yield (
                    f"The CPU provider computes most {fmt.name} nodes in float32, which hides an overflow that other "
                    "hardware would show. Run it without --deployed to round at every node."
                )
            return
        on_cpu, total = self._nodes_on_cpu(start)
        if on_cpu and len(on_cpu) == total:
            raise InputError(f"{provider} took none of the model's nodes: all fell back to the CPU. Check its options.")
        if kinds := [f"{count} {op}" for op, count in Counter(on_cpu).most_common()]:
            yield f"{provider} left {len(on_cpu):,} of {counted(total, 'node')} to the CPU: {listed(kinds)}."

    def _nodes_on_cpu(self, run: Run) -> tuple[list[str], int]:
        """The operators that a provider left to the CPU, and how many nodes the session has in all."""
        with tempfile.TemporaryDirectory() as folder:
            session = self.deployment.open(self._whole_source(), profile=Path(folder, "profile"))
            session.run(None, self._session_feeds(session, run.feeds | self._draws(run, len(self.model.graph.nodes))))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        placed = {event["name"]: event["args"] for event in events if "provider" in event.get("args", {})}
        return [args["op_name"] for args in placed.values() if args["provider"] == CPU], len(placed)

    def fused_into(self, node: Node) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "optimized.onnx")
            try:
                self.deployment.open(self.exported(self.prefix(self.model.position[node] + 1)), optimized=path)
            except CannotProbe:  # a provider that compiles its nodes cannot save them
                return None
            optimized = onnx.load(path, load_external_data=False).graph.node
        producers = {name: candidate for candidate in optimized for name in candidate.output}
        writer = producers.get(node.outputs[0])
        while (
            writer and writer.op_type != node.op and writer.op_type in ("Cast", "Reshape", "ReorderOutput", "Transpose")
        ):
            writer = producers.get(writer.input[0])
        if writer is None or (writer.op_type, writer.domain) == (node.op, node.domain):
            return None
        return f"{writer.domain}.{writer.op_type}".lstrip(".")


def _carrier(name: str) -> str:
    return f"{name}/float32"
