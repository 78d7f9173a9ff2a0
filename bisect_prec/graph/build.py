"""From protos to graphs: inline local functions, make names unique, and put the nodes in order."""

import heapq
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
from onnx.numpy_helper import from_array

from ..errors import InputError
from .limits import LimitError, Limits
from .model import Graph, Node, Weight
from .weights import WeightReader

# No real model comes near this.
_MAX_INLINED_NODES = 2_000_000


class UniqueNames:
    """Gives out each wanted name once, and `name_2`, `name_3`... after that."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._suffix: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._suffix[wanted] += 1
            name = f"{wanted}_{self._suffix[wanted] + 1}"
        self.taken.add(name)
        return name


@dataclass(frozen=True)
class _Scope:
    tensors: MutableMapping[str, str]
    """From the names in the file to the unique ones."""
    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


class GraphBuilder:
    """Copies what it needs, so the file's proto and its embedded weights can be freed afterwards."""

    def __init__(self, proto: ModelProto, reader: WeightReader, limits: Limits) -> None:
        self.weights: dict[str, Weight] = {}
        self.declared: dict[str, TypeProto] = {}
        self.opsets = opsets_of(proto)
        self._reader, self._limits = reader, limits
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._tensor_names = UniqueNames()
        self._expansions: dict[tuple[str, str, str], tuple[int, int]] = {}
        self._check_expansion(proto.graph)
        self.graph = self._graph(proto.graph, _Scope(ChainMap(), dict(self.opsets)))
        number_and_name([inner for node in self.graph.nodes for inner in node.walk()])

    def _check_expansion(self, graph: GraphProto) -> None:
        """Functions that call each other twice double the graph at each level, so it is counted before it is built."""
        calls, nodes = self._expansion(graph.node, _Scope({}, {})) if self._functions else (0, 0)
        if calls > self._limits.max_iterations:
            raise LimitError(
                f"The model's functions make {calls:,} calls, over the limit of {self._limits.max_iterations:,}. "
                "If that is intended, raise it with --max-iterations."
            )
        if nodes > _MAX_INLINED_NODES:
            raise InputError(f"The model's functions expand to over {_MAX_INLINED_NODES:,} nodes. Cut out a part.")

    def _expansion(self, protos: Iterable[NodeProto], scope: _Scope) -> tuple[int, int]:
        """How many calls these nodes make, and how many nodes they become."""
        parts = []
        for proto in protos:
            bodies = (attribute.g for attribute in proto.attribute if attribute.type == AttributeProto.GRAPH)
            parts += [self._expansion(body.node, self._deeper(scope)) for body in bodies]
            key = (proto.domain, proto.op_type, proto.overload)
            if key in self._functions and key not in self._expansions:
                calls, nodes = self._expansion(self._functions[key].node, self._deeper(scope))
                self._expansions[key] = calls + 1, nodes
            parts.append(self._expansions.get(key, (0, 1)))
        return sum(calls for calls, _ in parts), sum(nodes for _, nodes in parts)

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = replace(outer, tensors=ChainMap({}, outer.tensors))
        stored = {tensor.name: self._reader.dense(tensor) for tensor in proto.initializer}
        stored |= {tensor.values.name: self._reader.sparse(tensor) for tensor in proto.sparse_initializer}
        inputs = [value.name for value in proto.input if value.name not in stored]
        self._define([*stored, *inputs, *(name for node in proto.node for name in node.output)], scope)
        self.weights.update((scope.tensors[name], weight) for name, weight in stored.items())
        for value in (*proto.value_info, *proto.output, *proto.input):
            if value.name in scope.tensors and value.type.WhichOneof("value"):
                self.declared[scope.tensors[value.name]] = TypeProto.FromString(value.type.SerializeToString())
        nodes = [node for node_proto in proto.node for node in self._nodes(node_proto, scope)]
        outputs = [_resolve(value.name, scope, "A graph output") for value in proto.output]
        return Graph(in_order(nodes), [scope.tensors[name] for name in inputs], outputs)

    def _define(self, names: list[str], scope: _Scope) -> None:
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise InputError(f"The tensor {name} is defined {count} times. Export the model again.")
            scope.tensors[name] = self._tensor_names.claim(scope.prefix + name)

    def _nodes(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        reader = f"Node {proto.name or proto.op_type}"
        inputs = [_resolve(name, scope, reader) if name else "" for name in proto.input]
        outputs = [scope.tensors[name] if name else "" for name in proto.output]
        domain = _domain(proto.domain)
        own = NodeProto(op_type=proto.op_type, domain=domain, doc_string=proto.doc_string)
        own.metadata_props.extend(proto.metadata_props)
        for attribute in proto.attribute:
            source = scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if source is not None:
                own.attribute.append(source)
                own.attribute[-1].name = attribute.name
        if (domain, proto.op_type) == ("", "Constant"):
            self.weights[outputs[0]] = self._reader.constant(own)
            return []
        name = scope.prefix + proto.name if proto.name else ""
        node = Node(name, proto.op_type, domain, scope.opsets.get(domain, 1), inputs, outputs, own)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._inline(node, function, scope)
        self.opsets.setdefault(domain, node.opset)
        for position, attribute in reversed(list(enumerate(own.attribute))):
            if attribute.type == AttributeProto.GRAPH:
                node.bodies = {attribute.name: self._graph(attribute.g, self._deeper(scope))} | node.bodies
                del own.attribute[position]
            elif attribute.t.data_location == TensorProto.EXTERNAL:
                attribute.t.CopyFrom(from_array(self._reader.dense(attribute.t).read()))
        return [node]

    def _inline(self, call: Node, function: FunctionProto, outer: _Scope) -> list[Node]:
        arguments = {a.name: a for a in (*function.attribute_proto, *call.proto.attribute)}
        opsets = {**outer.opsets, **opsets_of(function)}
        prefix = f"{call.name or outer.prefix + call.op}/"
        scope = _Scope({}, opsets, prefix, arguments, self._deeper(outer).depth)
        made = {name for node in function.node for name in node.output}
        returned = [(inner, outer) for inner, outer in zip(function.output, call.outputs, strict=False) if outer]
        bound = {inner: outer for inner, outer in returned if inner in made}
        self._define([name for node in function.node for name in node.output if name not in bound], scope)
        scope.tensors.update(dict.fromkeys(function.input, "") | bound)
        scope.tensors.update(zip(function.input, call.inputs, strict=False))
        nodes = [node for proto in function.node for node in self._nodes(proto, scope)]
        for inner, name in returned:
            if (source := _resolve(inner, scope, f"Function {call.op}")) != name:
                nodes.append(Node("", "Identity", "", opsets[""], [source], [name], NodeProto()))
        return nodes

    def _deeper(self, scope: _Scope) -> _Scope:
        if scope.depth >= self._limits.max_depth:
            raise LimitError(
                f"Subgraphs and functions nest more than {self._limits.max_depth} deep. "
                "If that is intended, raise the limit with --max-depth."
            )
        return replace(scope, depth=scope.depth + 1)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _resolve(name: str, scope: _Scope, reader: str) -> str:
    if name not in scope.tensors:
        raise InputError(f"{reader} reads {name}, which no node, input or weight provides. Export the model again.")
    return scope.tensors[name]


def in_order(nodes: list[Node]) -> list[Node]:
    """The topological order closest to the file's: of the nodes that are ready, the earliest goes next."""
    made = {name for node in nodes for name in node.outputs}
    waiting = [sum(name in made for name in node.reads) for node in nodes]
    readers = defaultdict(list)
    for position, node in enumerate(nodes):
        for name in node.reads:
            readers[name].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in (p for name in ordered[-1].outputs for p in readers.get(name, ())):
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise InputError(f"The graph has a cycle at or before node {stuck.name or stuck.op}. Export the model again.")
    return ordered


def number_and_name(nodes: list[Node]) -> None:
    """The first node with a name keeps it. The others get one that no node of the file has."""
    names = UniqueNames(node.name for node in nodes)
    seen = {""}
    for index, node in enumerate(nodes):
        node.index = index
        if node.name in seen:
            node.name = names.claim(node.name or f"{node.op}_{index}")
        seen.add(node.name)
        for body in node.bodies.values():
            for child in body.nodes:
                child.parent = node
