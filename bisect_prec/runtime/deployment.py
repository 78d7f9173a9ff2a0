"""How a whole model is opened in onnxruntime: its provider, and its optimisers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ..errors import CannotProbe, InputError
from ..graph.export import Exported
from .sessions import OPTIMIZATION_LEVELS, create_session, reason_of, session_options

CPU = "CPUExecutionProvider"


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
