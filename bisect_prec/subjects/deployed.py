"""The model in one optimised onnxruntime session, and its prefixes in sessions of their own."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from ..errors import InputError, NodeError
from ..graph.evaluate import Run
from ..graph.export import Exported, export
from ..graph.load import is_text
from ..graph.model import Graph, Model, Node, Values
from ..graph.roles import is_random
from ..numerics.formats import is_float
from ..reference.engine import Reference
from ..runtime.sessions import OPTIMIZATION_LEVELS, create_session, reason_of, session_options
from .subject import CannotProbe

_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Deployment:
    provider: str = _CPU
    options: Mapping[str, str] = field(default_factory=dict)
    level: str = "all"
    disabled: tuple[str, ...] = ()
    """Names of onnxruntime's optimisers."""
    libraries: Sequence[Path] = ()

    @classmethod
    def choose(
        cls, provider: str | None, options: Mapping[str, str], level: str, libraries: Sequence[Path]
    ) -> "Deployment":
        if level not in OPTIMIZATION_LEVELS:
            raise InputError(f"There is no optimisation level {level}. Choose from {', '.join(OPTIMIZATION_LEVELS)}.")
        # The Azure provider calls remote endpoints, and runs no kernel itself.
        available = [name for name in ort.get_available_providers() if not name.startswith("Azure")]
        wanted = (provider or _CPU).lower().removesuffix("executionprovider")
        matches = [name for name in available if name.lower() == f"{wanted}executionprovider"]
        if not matches:
            raise InputError(
                f"This onnxruntime has no provider {provider}. It has {', '.join(available)}. "
                "Install the onnxruntime package that includes it."
            )
        return cls(matches[0], options, level, libraries=libraries)

    def open(self, source: Exported | Path, optimized: Path | None = None, profile: Path | None = None) -> Any:
        """A session, or CannotProbe. It can save its optimised graph, or profile its runs."""
        options = session_options(self.level, self.libraries, threads=0)
        if optimized:
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        model, held = (source, {}) if isinstance(source, Path) else (source.proto, source.held)
        try:
            session = create_session(
                model,
                options,
                {name: weight.read() for name, weight in held.items()},
                [(self.provider, dict(self.options))],
                disabled_optimizers=set(self.disabled),
            )
        except Exception as error:
            raise CannotProbe(reason_of(error)) from error
        if self.provider not in session.get_providers():
            raise InputError(
                f"{self.provider} is installed but did not start, so onnxruntime fell back to the CPU. "
                "Check its drivers, libraries and options."
            )
        return session


class Deployed:
    """Each prefix's only outputs are the tensors live at its cut, so that fusions inside it survive."""

    def __init__(self, reference: Reference, deployment: Deployment, model: Model | None = None) -> None:
        self.model, self.deployment = model or reference.model, deployment
        self._reference = reference
        self._random = [node for node in self.model.graph.nodes if is_random(node)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Deployed, (self._reference, self.deployment, self.model)

    def without(self, optimizers: Sequence[str]) -> "Deployed":
        return Deployed(self._reference, replace(self.deployment, disabled=tuple(optimizers)), self.model)

    def on(self, piece: Model) -> "Deployed":
        return Deployed(self._reference, self.deployment, piece)

    def run_prefix(self, run: Run, stop: int) -> Run:
        """Always from the inputs: a session that began at an earlier cut would be optimised differently."""
        feeds = run.feeds
        graph = self.prefix(stop, feeds)
        values = {name: feeds[name] for name in self._live(stop) if name in feeds}
        if graph.outputs:
            feeds = feeds | self._draws(run, stop)
            is_whole = stop == len(self.model.graph.nodes) and not feeds.keys() & self.model.overridable
            session = self._whole if is_whole else self.deployment.open(self.exported(graph))
            try:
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
        steps = Run(self.model, dict(run.feeds)).steps(lambda node: self._reference, max(ends, default=0))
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
        converted = {}
        for name, value in feeds.items():
            if is_float(value):
                dtype = helper.tensor_dtype_to_np_dtype(self.model.types[name])
                with np.errstate(over="ignore"):
                    value = value.astype(np.float32 if self._outer_name(name) != name else dtype, copy=False)
            converted[self._outer_name(name)] = value
        return {name: value for name, value in converted.items() if name in wanted}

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

    def nodes_on_cpu(self, run: Run) -> tuple[list[str], int]:
        """The operators that a provider left to the CPU, and how many nodes the session has in all."""
        if self.deployment.provider == _CPU:
            return [], 0
        with tempfile.TemporaryDirectory() as folder:
            session = self.deployment.open(self._whole_source(), profile=Path(folder, "profile"))
            session.run(None, self._session_feeds(session, run.feeds | self._draws(run, len(self.model.graph.nodes))))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        placed = {event["name"]: event["args"] for event in events if "provider" in event.get("args", {})}
        return [args["op_name"] for args in placed.values() if args["provider"] == _CPU], len(placed)

    def fused_into(self, node: Node) -> str | None:
        """The operator that writes this node's output in the optimised prefix, if it is another one."""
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
