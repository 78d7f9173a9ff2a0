"""How a whole model is opened in onnxruntime: its provider, and its optimisers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ...errors import CannotProbe, InputError
from ...graph.export import Exported
from ...graph.runtime.sessions import OPTIMIZATION_LEVELS, create_session, reason_of, session_options
from .builds import clash

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"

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


@dataclass(frozen=True)
class Deployment:
    provider: str = CPU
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
        wanted = (provider or CPU).lower().removesuffix("executionprovider")
        matches = [name for name in available if name.lower() == f"{wanted}executionprovider"]
        if not matches:
            raise InputError(
                f"This onnxruntime has no provider {provider}. It has {', '.join(available)}. "
                f"{clash() or 'Uninstall onnxruntime, and install the build that has it, such as onnxruntime-gpu.'}"
            )
        return cls(matches[0], options, level, libraries=libraries)

    @property
    def uses_tf32(self) -> bool:
        return self.provider == CUDA and str(self.options.get("use_tf32", "1")).lower() not in ("0", "false")

    def _providers(self) -> list[tuple[str, dict[str, str]]]:
        """What TensorRT cannot take goes to CUDA, as it does in a usual deployment."""
        has_cuda = self.provider == TENSORRT and CUDA in ort.get_available_providers()
        return [(self.provider, dict(self.options)), *[(CUDA, {})] * has_cuda]

    def ignored_options(self, session: Any) -> list[str]:
        known = session.get_provider_options().get(self.provider, {})
        # A provider other than the CPU may list none of its options, and then nothing can be said.
        return [key for key in self.options if key not in known] if known or self.provider == CPU else []

    def open(
        self,
        source: Exported | Path,
        optimized: Path | None = None,
        profile: Path | None = None,
        is_logged: bool = False,
    ) -> Any:
        """A session, or CannotProbe. It can save its optimised graph, or profile its runs."""
        options = session_options(self.level, self.libraries, threads=0)
        options.log_severity_level = 1 if is_logged else options.log_severity_level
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
                self._providers(),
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
