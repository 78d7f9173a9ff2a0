"""The cause of a failure in a deployed session: the format, or something that the optimiser did."""

from collections.abc import Sequence
from dataclasses import replace

from ..locate.bisect import Boundary, Prober
from ..phrases import number
from ..report import Culprit
from ..search.subset import minimize
from ..subjects.deployed import Deployed
from ..subjects.subject import CannotProbe
from .causes import diagnose

# onnxruntime has no call that lists its optimisers. It ignores the names that it does not know.
OPTIMIZERS = (
    "QDQSelectorActionTransformer QDQS8ToU8Transformer QDQPropagationTransformer DoubleQDQPairsRemover "
    "QDQFinalCleanupTransformer WeightBiasQuantization ReluQuantRewrite ClipQuantRewrite WhereDummyDq "
    "DQMatMulNBitsFusion Avx2WeightS8ToU8Transformer DynamicQuantizeMatMulFusion MatMulIntegerToFloatFusion "
    "MatMulNBitsFusion ConstantFolding ConstantSharing CommonSubexpressionElimination CastElimination "
    "CastChainElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion "
    "NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion "
    "LabelEncoderFusion MatMulAddFusion ReshapeFusion TransposeOptimizer GemmActivationFusion "
    "ConvActivationFusion ConvAddActivationFusion GeluFusionL1 GeluFusionL2 LayerNormFusionL1 LayerNormFusionL2 "
    "SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion MatmulTransposeFusion BiasGeluFusion "
    "GroupQueryAttentionFusion SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion "
    "BiasSoftmaxFusion MatMulScaleFusion MatMulActivationFusion GeluApproximation NchwcTransformer "
    "NhwcTransformer FuseFp16InitializerToFp32NodeTransformer"
).split()


def diagnose_deployed(prober: Prober, boundary: Boundary, subject: Deployed) -> Culprit:
    case, node = prober.case, boundary.node
    fused = subject.fused_into(node)
    plain = case.emulated()
    plain_prober = Prober(plain, plain.whole())
    here, probe = plain_prober.outcome(node.index), prober.outcome(node.index)
    assert here is not None and probe is not None
    if here.size >= probe.size / 2:
        return replace(diagnose(plain_prober, boundary), fused_into=fused)

    def passes_without(optimizers: Sequence[str]) -> bool:
        case.progress("Trying optimisers", 0, None)
        stop = case.model.position[node] + 1
        try:
            outcome = case.attempt(
                lambda: subject.without(optimizers).run_prefix(case.start(), stop).finish(case.in_float64)
            )
        except CannotProbe:
            return False
        return not outcome.fails or outcome.size < probe.size / 10

    cure = minimize(OPTIMIZERS, passes_without) if passes_without(OPTIMIZERS) else []
    became = f"{node.op} becomes {fused}, and the" if fused else "The"
    result = (
        f"raises ({probe.raised.reason})" if probe.raised else f"is {number(probe.ratio, 2)} times over the tolerance"
    )
    evidence = (
        f"{became} prefix that ends here {result}. Node by node, it uses {number(here.ratio, 2)} of the tolerance."
    )
    remedy = "Lower --opt-level or change the provider's precision options, and report it with --repro."
    if cure:
        remedy = f"Create the session with disabled_optimizers={list(cure)}, which cures it."
    straw = boundary.first_straw.name if boundary.first_straw else None
    return Culprit(
        node.name,
        "kernel",
        evidence,
        remedy,
        first_straw=straw,
        fused_into=fused,
        cured_by_disabling=", ".join(cure) or None,
    )
