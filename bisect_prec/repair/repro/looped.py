"""What a repro can hold of a run in steps: a stream as one model with a Loop around it, or else one step."""

import itertools
from dataclasses import replace

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ...analysis.case import Case
from ...analysis.prepare import prepare
from ...data.dataset import Batch, Dataset
from ...errors import InputError
from ...graph.build import UniqueNames
from ...graph.cut import at_opset
from ...graph.declared import as_declared
from ...graph.export import export
from ...graph.load import load_exported
from ...graph.model import Values
from ...programs.stepped import Stepped
from ...programs.stream import Stream
from ...settings import Settings
from .piece import Piece, case_of


def call_at(case: Case, step: int) -> Case:
    """On the reference's state, as the model would be given it."""
    call = next(itertools.islice(case.calls(), step, None))
    feeds = call.batch.feeds
    state = as_declared({name: feeds[name] for name in case.program.states}, case.model)
    return Case(call.study, Batch(feeds | state), case.progress)


def _one_step(case: Case, step: int, culprit: str) -> Case:
    """Of the part that holds the culprit, if the program has several."""
    assert isinstance(case.program, Stepped)
    alone = call_at(case, step)
    for part in case.program.parts(case.model, step):
        if part is not case.model and culprit in part.by_name:
            alone = case_of(Piece(part.graph, alone.batch.feeds), alone, alone.judge)
    if not alone.whole().fails:
        raise InputError(
            "This failure needs its steps, and a repro can hold them only for --state, without --reference, on "
            "samples of one shape. Pass on the model with its data and this command."
        )
    return alone


def as_one_call(case: Case, settings: Settings, culprit: str, blamed: int) -> Case:
    """`blamed` is the culprit's step."""
    course, program, model = case.batch, case.program, case.model
    count, states = program.count, program.states
    is_plain = all(isinstance(x, np.ndarray) for x in course.feeds.values()) and not settings.reference
    if not (isinstance(program, Stream) and is_plain) or course.feeds.keys() - set(model.graph.inputs):
        return _one_step(case, blamed, culprit)
    judged = [name for name, rows in program.kept.items() if len(rows) == count]
    if not judged:
        raise InputError("The outputs of so many steps are too large for a repro. Give fewer --steps.")
    exported = export(at_opset(model, 11) if model.opsets.get("", 13) < 11 else model)
    graph, tensors, names = exported.proto.graph, UniqueNames(model.types), UniqueNames(model.by_name)
    del graph.input[:], graph.output[:]
    body, feeds = GraphProto(name="step"), dict(course.feeds)

    def value(name: str, elem_type: int, rank: int | None = None) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, elem_type, None if rank is None else [None] * rank)

    def add(op: str, inputs: list[str], output: str) -> str:
        body.node.append(helper.make_node(op, inputs, [output], names.claim(f"steps/{op}")))
        return output

    def constant(name: str, array: object) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(array), tensors.claim(name)))
        return str(graph.initializer[-1].name)

    outer: Values = {}
    step, go_on = tensors.claim("step"), tensors.claim("go_on")
    body.input.extend([value(step, TensorProto.INT64, 0), value(go_on, TensorProto.BOOL, 0)])
    for name in (*states, *(name for name in feeds if name not in states)):
        outer[given := tensors.claim(f"{name}/{'first' if name in states else 'steps'}")] = feeds[name]
        graph.input.append(value(given, model.types[name], feeds[name].ndim))
        if name in states:
            body.input.append(value(name, model.types[name], feeds[name].ndim))
        else:
            samples = constant(f"{name}/samples", len(feeds[name]))
            add("Gather", [given, add("Mod", [step, samples], tensors.claim(f"{name}/sample"))], name)
    body.node.extend(graph.node)
    body.output.append(value(add("Identity", [go_on], tensors.claim("go_on/next")), TensorProto.BOOL, 0))
    for name in (*states.values(), *judged):
        body.output.append(value(add("Identity", [name], tensors.claim(f"{name}/next")), model.types[name]))
    stacked = {name: tensors.claim(f"{name}/steps") for name in judged}
    inputs = [constant("steps/count", count), constant("steps/go_on", True), *list(outer)[: len(states)]]
    outputs = [*(tensors.claim(f"{name}/last") for name in states), *stacked.values()]
    del graph.node[:]
    graph.node.append(helper.make_node("Loop", inputs, outputs, names.claim("steps"), body=body))
    graph.output.extend(value(new, model.types[name], case.expected[name].ndim) for name, new in stacked.items())

    # A script judges all the steps together.
    looped, judge = load_exported(exported, model.limits), case.judge.of_steps(False)
    plain = settings.only_who_computes()
    judge = replace(
        judge,
        outputs={new: judge.outputs[name] for name, new in stacked.items()},
        per_output={new: judge.tolerance_for(name) for name, new in stacked.items()},
        bases={new: judge.bases[name] for name, new in stacked.items()},
    )
    study = prepare(looped, Dataset(outer, looped, plain), plain)
    whole = Case(replace(study, judge=judge), Batch(outer), case.progress)
    return whole if whole.whole().fails else _one_step(case, blamed, culprit)
