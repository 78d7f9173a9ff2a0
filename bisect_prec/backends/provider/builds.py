"""onnxruntime comes in several packages that install into one folder, so the last one installed wins."""

from importlib import metadata

_BUILDS = ("gpu", "directml", "openvino", "qnn", "migraphx", "rocm", "cann", "vitisai", "webgpu", "training")


def clash() -> str | None:
    """What is wrong and how to repair it, if two of them are installed."""
    installed = [
        name for name in ("onnxruntime", *(f"onnxruntime-{build}" for build in _BUILDS)) if _is_installed(name)
    ]
    if len(installed) < 2:
        return None
    return (
        f"{' and '.join(installed)} are both installed, and overwrite each other. "
        f"To repair that, run: pip uninstall -y {' '.join(installed)} && pip install {installed[-1]}"
    )


def _is_installed(name: str) -> bool:
    try:
        files = metadata.distribution(name).files or ()
    except metadata.PackageNotFoundError:
        return False
    return any(file.parts[0] == "onnxruntime" for file in files)
