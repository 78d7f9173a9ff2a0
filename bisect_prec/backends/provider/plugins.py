"""Providers that come as packages of their own, named onnxruntime-ep-*."""

import importlib
from functools import cache
from importlib import metadata
from typing import Any

import onnxruntime as ort

_PACKAGES = {"webgpu": "onnxruntime-ep-webgpu", "openvino": "onnxruntime-ep-openvino"}
_BUILDS = {"cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "dml": "onnxruntime-directml"}


def installed() -> dict[str, str]:
    """For each provider, the module that knows its library."""
    packages = (
        each for each in metadata.distributions() if (each.name or "").replace("_", "-").startswith("onnxruntime-ep-")
    )
    files = (file for package in packages for file in package.files or ())
    modules = {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}
    return {name: module for module in sorted(modules) for name in importlib.import_module(module).get_ep_names()}


def how_to_install(provider: str) -> str:
    """For a name in lower case, without ExecutionProvider."""
    if provider in _PACKAGES:
        return f"To get it, run: pip install {_PACKAGES[provider]}"
    if provider in _BUILDS:
        return f"To get it, run: pip uninstall -y onnxruntime && pip install {_BUILDS[provider]}"
    return "Check the name, or install its onnxruntime-ep-* package or the build of onnxruntime that has it."


@cache
def _register(module: str) -> None:
    ort.register_execution_provider_library(module, importlib.import_module(module).get_library_path())


def devices_of(provider: str, module: str) -> list[Any]:
    """This loads native code, so it is for the child process."""
    _register(module)
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]
