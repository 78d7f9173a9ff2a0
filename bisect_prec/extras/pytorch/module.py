"""Exporting a module as it runs, under autocast or not, and running it in PyTorch itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from ...base.numerics.formats import Array
from ...errors import InputError

# The first in which convolutions, Sin and Cos have bfloat16.
_OPSET = 22


class Call:
    def __init__(self, module: Any, arguments: Any) -> None:
        """`arguments` is a tensor, a tuple of positional arguments, or a dict of keyword arguments."""
        self._module = module
        self._kwargs = dict(arguments) if isinstance(arguments, Mapping) else {}
        self._args = tuple(arguments) if isinstance(arguments, tuple | list) else () if self._kwargs else (arguments,)
        self._tensors = _tensors((self._args, self._kwargs))
        if not self._tensors:
            raise InputError("Give a module's arguments as tensors: one, a tuple, or a dict by keyword.")
        self.device = str(self._tensors[0].device.type)

    def exported(self, autocast: str | None) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """With its inputs by name."""
        with self._running(autocast, "exported"):
            # The optimiser would fold autocast's roundings into the weights, and float64 could not see them.
            program = torch.onnx.export(
                self._module,
                self._args,
                kwargs=self._kwargs,
                dynamo=True,
                optimize=False,
                opset_version=_OPSET,
                verbose=False,
            )
            proto = program.model_proto
            return proto, {x.name: _array(t) for x, t in zip(proto.graph.input, self._tensors, strict=True)}

    def error_of(self, autocast: str) -> float:
        """The largest relative L2 error of an output under autocast, against the run without it."""
        runs = []
        for mode in autocast, None:
            with self._running(mode, "run"), torch.no_grad():
                outputs = _tensors(self._module(*self._args, **self._kwargs))
            runs.append([_array(x).astype(np.float64) for x in outputs if x.is_floating_point()])
        with np.errstate(all="ignore"):
            errors = [
                np.linalg.norm((got - right)[np.isfinite(right)]) / (np.linalg.norm(right[np.isfinite(right)]) or 1)
                for got, right in zip(*runs, strict=True)
            ]
        return float(np.max(errors, initial=0))

    @contextmanager
    def _running(self, autocast: str | None, verb: str) -> Iterator[None]:
        """In evaluation mode, which it leaves as it found it."""
        modes = [(part, part.training) for part in self._module.modules()]
        self._module.eval()
        try:
            with torch.autocast(self.device, getattr(torch, autocast or "bfloat16"), enabled=bool(autocast)):
                yield
        except ImportError as error:
            raise InputError("PyTorch's exporter needs another package:", "pip install onnxscript") from error
        except Exception as error:
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            raise InputError(f"The module cannot be {verb} ({reason}). Check it with torch.export.export.") from error
        finally:
            for part, was_training in modes:
                part.training = was_training


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _array(tensor: Any) -> Array:
    """numpy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
