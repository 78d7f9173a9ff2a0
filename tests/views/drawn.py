"""Reports written out by hand, so that what a view should show does not depend on the analysis."""

from dataclasses import replace

import onnx

from bisect_prec.report import (
    Crossing,
    Culprit,
    Effect,
    Element,
    NodeResult,
    Noise,
    OutputResult,
    Probe,
    Quantization,
    Report,
    Setup,
    StepResult,
)
from tests import models

INF = float("inf")
# Each name, and how every view must show it.
ODD_NAMES = {
    "[red]x[/]": "[red]x[/]",
    "</script><script>document.title=1</script><img src=x>": "</script><script>document.title=1</script><img src=x>",
    "a\x1b[2Jb\nc\u202e": "a\\x1b[2Jb\\nc\\u202e",
    "[@click=app.quit]$verdict :smile:": "[@click=app.quit]$verdict :smile:",
}


def _node(name, op, module, producers, total, local, **more):
    return NodeResult(
        name,
        op,
        tuple(module.split("/")) if module else (),
        producers=tuple(producers.split()),
        input_shapes=((4, 16),),
        tensor=f"{name}_out",
        shape=(4, 16),
        format="float16",
        total=total,
        local=local,
        inherited=total - local if total < INF else 1e-3,
        ratio=total / 0.02,
        **{"low": -3.0, "high": 300.0} | more,
    )


def failing():
    """`mask` crosses and heals at `softmax`. `square` overflows, and that lasts to the output.

    It is a report of the first release: no faults, shares or drift.
    """
    nodes = (
        _node("lookup", "Gather", "embed", "", 4e-4, 4e-4),
        _node("scale", "Mul", "embed", "lookup", 6e-4, 3e-4),
        _node("mask", "Where", "", "", INF, INF),
        _node("scores", "Add", "block/attention", "scale mask", INF, 2e-4),
        _node("softmax", "Softmax", "block/attention", "scores", 1e-3, 9e-4, attributes={"axis": "-1"}),
        _node(
            "square",
            "Pow",
            "block/norm",
            "softmax",
            INF,
            INF,
            gain=2.0,
            low=0.0,
            high=90000.0,
            overflows=True,
            source="norm.py:12",
            code="x.pow(2)",
            ulps=(4, 40, 12, 6, 1, 0, 0, 0, 0, 0, 0, 1),
            worst=(Element((1, 3), INF, 90000.0, INF),),
        ),
        _node("root", "Sqrt", "block/norm", "square", INF, 1e-4),
        _node("unit", "Div", "block/norm", "softmax root", 0.9, 4e-4),
        _node("project", "MatMul", "head", "unit", 0.8, 2e-3),
    )
    return Report(
        verdict="fail",
        first_crossing=Crossing("mask", "-inf for -3.4e38", heals_at="softmax"),
        culprit=Culprit("square", "overflow", "300^2 = 90,000 is beyond 65,504.", "Keep it in float32.", "unit"),
        outputs=(OutputResult("y", (4, 4), 40.0, 0.25, 0.5, 0.02, 0.01, Element((1, 0), 0.0, 2.0)),),
        probes=(Probe("project", 8, "fail", 40.0), Probe("softmax", 4, "pass", 0.05), Probe("square", 5, "fail", 40.0)),
        nodes=nodes,
        setup=Setup("float16", "float16", 0.02, model="net.onnx", data=("net.npz",), options={"precision": "float16"}),
    )


def faulty():
    """Two overflows of one kind, and a cancellation. The mask is harmless, and the share of `root` is unknown."""
    report = failing()
    drifts = 3e-4, 5e-4, 0.0, 6e-4, 9e-4, INF, INF, 0.7, 0.5
    shares = 0.05, 0.1, 0.0, 0.15, 0.2, 0.0, None, 0.1, 0.4
    nodes = {n.name: replace(n, drift=d, share=s) for n, d, s in zip(report.nodes, drifts, shares, strict=True)}
    nodes["project"] = replace(nodes["project"], weights=("head.weight",), tensor="logits")
    nodes["again"] = replace(nodes["square"], name="again", module=("head", "norm"), tensor="again_out")
    first = replace(report.culprit, kind=0)
    repeat = replace(first, node="again", magnifier=None)
    other = Culprit("scale", "cancellation", "1,023 and 1,024 cancel.", "Subtract first.", kind=1)
    return replace(
        report,
        nodes=tuple(nodes.values()),
        culprit=first,
        faults=(first, repeat, other),
        noise=Noise("y", 0.002, 0.1),
        explained=0.97,
        ranking=(Effect("square", 0.5, 2), Effect("project", 1.3e-3), Effect("softmax", 9e-4, measured=False)),
        module_ranking=(Effect("head", 1.3e-3, 2, measured=False),),
    )


def quantised():
    report = faulty()
    fits = {
        "scale": Quantization("coarse", 0.5, -64, 63, -60, 60, 0.0, 0.0, 30.0),
        "unit": Quantization("clipped", 0.01, 0, 2.5, 0, 9, 0.07, 0.9, 12.0),
    }
    return replace(
        report, nodes=tuple(replace(n, quantization=(fits[n.name],)) if n.name in fits else n for n in report.nodes)
    )


def with_names(*names):
    report = faulty()
    more = (replace(report.nodes[0], name=name, module=("deep", "down", "here"), share=0.0) for name in names)
    return replace(report, nodes=(*report.nodes, *more))


def without_intermediates():
    report = failing()
    nodes = tuple(NodeResult(node.name, node.op, node.module, producers=node.producers) for node in report.nodes)
    return replace(report, nodes=nodes, first_crossing=None)


def all_called(name):
    """Every text that a model can supply is this one."""
    report = failing()
    node = replace(
        report.by_name["square"], name=name, op=name, module=(name,), source=name, code=name, tensor=name, producers=()
    )
    node = replace(node, attributes={name: name}, weights=(name,), share=0.3, worst=(Element((0,), name, name),))
    readers = [replace(node, name=f"{name}{count}", producers=(name,)) for count in (1, 2)]
    return replace(
        report,
        nodes=(node, *readers),
        first_crossing=Crossing(name, name),
        culprit=Culprit(name, "overflow", name, name),
        faults=tuple(Culprit(each.name, "overflow", name, name, kind=0) for each in (node, readers[0])),
        outputs=(replace(report.outputs[0], name=name),),
        probes=(Probe(name, 0, "fail", 2.0, name),),
        notes=(name,),
        setup=replace(report.setup, model=name, version=name),
    )


def rms_norm_files(folder, culprit="square"):
    model, feeds = models.rms_norm()
    model.graph.node[0].name = culprit
    onnx.checker.check_model(model)
    return models.save(folder, model, feeds)


MARKUP = "<img src=x>[red]\x1b[2J"


def drifting(count):
    """The error grows from 1e-4 to 0.1, and the last quarter fails."""
    errors = (10 ** (3 * step / (count - 1) - 4) for step in range(count))
    steps = [StepResult(i, output="y", l2=l2, ratio=2.0 * (4 * i >= 3 * count)) for i, l2 in enumerate(errors)]
    return replace(failing(), steps=tuple(steps), first_divergent_step=3 * count // 4)


def generating():
    same = StepResult(0, token=1, subject_token=1, kl=1e-3, margin=2.0, text=" is", subject_text=" is")
    figures = {"gap": 2.0, "probability": 0.8, "subject_probability": 0.1, "kl": 1.5}
    changed = replace(same, step=1, subject_token=2, change="damage", text=" blue", subject_text=MARKUP, **figures)
    return replace(failing(), steps=(same, changed), first_divergent_step=1, prompts=("The sky",))
