"""A provider as `measure` sees it. It runs in a child process, so a kernel that crashes is only a gap."""

from collections.abc import Sequence
from importlib import metadata

import onnx
import onnxruntime as ort

from ...base.child import Child, Raised
from ...base.numerics.formats import Array
from ...errors import CannotProbe
from ...graph.export import Exported
from ...graph.model import Values
from ...graph.runtime.sessions import reason_of
from ..provider.deployment import Deployment
from ..provider.host import Hosted


class Device:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._child = deployment, Child()
        self.name = deployment.name.lower()

    @property
    def about(self) -> str:
        deployment = self._deployment
        parts = [f"{deployment.provider} in onnxruntime {ort.__version__}"]
        if deployment.plugin:
            package = metadata.packages_distributions()[deployment.plugin][0]
            parts.append(f"{package} {metadata.version(package)}")
        parts += [f"{key}={value}" for key, value in deployment.options.items()]
        return f"Measured on {', '.join(parts)}."

    def takes(self, model: onnx.ModelProto) -> bool:
        """Whether it has kernels for all the nodes. Raises CannotProbe if the model does not load."""
        session = self._session(model)
        try:
            session.open()
        except Raised as crash:
            raise CannotProbe(str(crash)) from crash
        return all(each.provider == self._deployment.provider for each in session.placed)

    def run(self, model: onnx.ModelProto, feeds: Sequence[Values]) -> list[Array]:
        """The first output for each of the feeds. Raises CannotProbe if it raises or crashes."""
        session = self._session(model)
        try:
            return [session.run(each)[model.graph.output[0].name] for each in feeds]
        except Raised as error:
            raise CannotProbe(reason_of(error)) from error

    def _session(self, model: onnx.ModelProto) -> Hosted:
        return Hosted(self._child, self._deployment, lambda: Exported(model, {}))
