"""How a whole model is opened in onnxruntime: its provider, and its optimisers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ...errors import InputError
from ...graph.runtime.sessions import OPTIMIZATION_LEVELS
from . import plugins
from .builds import clash

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

# onnxruntime logs its optimisers, but not the rules inside them, nor any after a crash. It ignores unknown names.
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


# Options that trade speed for accuracy. Each is tried on a fault before it is named. NODES stands for the faulty ones.
NODES = "<nodes>"
_CAREFUL_OPTIONS = {
    CUDA: {"use_tf32": "0"},
    TENSORRT: {"trt_layer_norm_fp32_fallback": "1", "trt_fp16_enable": "0"},
    WEBGPU: {"enableMatmulFp32Accumulation": "1", "preferredLayout": "NCHW", "forceCpuNodeNames": NODES},
}


@dataclass(frozen=True)
class Deployment:
    provider: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    level: str = "all"
    disabled: Sequence[str] = ()
    """Names of onnxruntime's optimisers."""
    libraries: Sequence[Path] = ()
    plugin: str | None = None
    """The module of a provider that is not built in."""
    is_light: bool = False
    """For a few dozen calls beside other work: on one thread, and without first packing the weights."""

    @classmethod
    def choose(
        cls, provider: str | None, options: Mapping[str, Any], level: str, libraries: Sequence[Path] = ()
    ) -> "Deployment":
        if level not in OPTIMIZATION_LEVELS:
            raise InputError(f"There is no optimisation level {level}. Choose from {', '.join(OPTIMIZATION_LEVELS)}.")
        wanted = (provider or CPU).lower().removesuffix("executionprovider")
        # The Azure provider calls remote endpoints, and runs no kernel itself.
        available: dict[str, str | None] = {n: None for n in ort.get_available_providers() if not n.startswith("Azure")}
        if wanted != "cpu":
            available |= plugins.installed()
        for name, module in available.items():
            if name.lower() == f"{wanted}executionprovider":
                texts = {key: str(value) for key, value in options.items()}
                return cls(name, texts, level, libraries=libraries, plugin=module)
        raise InputError(
            f"This onnxruntime has no provider {provider}. It has {', '.join(available)}. "
            f"{clash() or plugins.how_to_install(wanted)}"
        )

    @property
    def name(self) -> str:
        return short_name(self.provider)

    @property
    def uses_tf32(self) -> bool:
        return self.provider == CUDA and str(self.options.get("use_tf32", "1")).lower() not in ("0", "false")

    def careful_options(self, nodes: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Those that might cure a fault at these nodes, the cheapest first."""
        for key, value in _CAREFUL_OPTIONS.get(self.provider, {}).items():
            if key not in self.options:
                yield key, "\n".join(nodes) if value == NODES else value

    def providers(self) -> list[tuple[str, dict[str, str]]]:
        """What TensorRT cannot take goes to CUDA, as it does in a usual deployment."""
        chosen = [(self.provider, dict(self.options))]
        if self.provider == TENSORRT and CUDA in ort.get_available_providers():
            chosen.append((CUDA, {}))
        return chosen


def short_name(provider: str) -> str:
    return "WebGPU" if provider == WEBGPU else provider.removesuffix("ExecutionProvider")
