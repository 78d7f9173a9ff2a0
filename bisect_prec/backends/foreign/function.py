"""A Python function as the backend."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array
from ...base.phrases import counted, listed
from ...data.dataset import Batch
from ...errors import InputError
from ...graph.declared import as_fed
from ...graph.model import Model, Values
from ...reference.loading import import_user_code
from .implementation import Implementation, Shape, Shown


class Function(Implementation):
    def __init__(self, module: str, name: str, model: Model, first_feeds: Values) -> None:
        super().__init__(f"{module}:{name}")
        self._model = model
        try:
            function = getattr(import_user_code(module), name, None)
        except SystemExit as error:  # its exit code would pass for a verdict
            raise InputError(f"{module} exits when it is imported. Guard its script with __name__.") from error
        if not callable(function):
            raise InputError(f"{module} has no function {name}. Check the name.")
        self._function: Callable[..., Any] = function
        try:
            self._parameters = list(inspect.signature(function).parameters)
        except ValueError:  # compiled functions may have no signature
            self._parameters = []
        self._last = first_feeds, self._call(first_feeds)
        self.names = list(self._last[1])

    def show(self, batch: Batch, rows: int | None, output: str, shape: Shape) -> Shown:
        """Only outputs are kept for every batch. The few batches that are traced run again."""
        kept = {name: x for name, x in self._results(batch.feeds).items() if name in self._model.graph.outputs}
        feeds = batch.feeds  # holding the batch would keep every one alive
        everything = cache(lambda: self._results(feeds))
        return lambda name, shape: self.fitted(kept[name] if name in kept else everything()[name], shape)

    def _results(self, feeds: Values) -> dict[str, Array]:
        if feeds is not self._last[0]:
            results = self._call(feeds)
            if missing := [name for name in self.names if name not in results]:
                raise InputError(f"{self.label} returns {listed(missing)} only for some batches. Return it for all.")
            self._last = feeds, results
        return self._last[1]

    def _call(self, feeds: Values) -> dict[str, Array]:
        feeds = copy.deepcopy(as_fed(feeds, self._model))  # it may write to them
        by_name = feeds.keys() <= set(self._parameters)
        as_dict = self._parameters[:1] == ["feeds"] or (len(self._parameters) == 1 < len(feeds))
        try:
            if by_name:
                returned = self._function(**feeds)
            else:
                returned = self._function(feeds) if as_dict else self._function(*feeds.values())
        except (Exception, SystemExit) as error:
            how = "by keyword" if by_name else "in a dict" if as_dict else "by position"
            hint = "" if by_name or as_dict else " To get a dict by input name, call its parameter `feeds`."
            raise InputError(
                f"{self.label} raised {type(error).__name__}: {error}. It was given {listed(list(feeds))} {how}.{hint}"
            ) from error
        return {name: self._array(name, value) for name, value in self._by_name(returned).items()}

    def _by_name(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, Mapping):
            if not all(isinstance(name, str) for name in returned):
                raise InputError(f"{self.label} returned a mapping whose keys are not names. Key it by tensor name.")
            return dict(returned)
        outputs = self._model.graph.outputs
        values = returned if isinstance(returned, list | tuple) else [returned]
        if len(values) != len(outputs):
            raise InputError(
                f"{self.label} returned {counted(len(values), 'value')}, and the model has "
                f"{counted(len(outputs), 'output')}. Return an array for each, or a dict by tensor name."
            )
        return dict(zip(outputs, values, strict=True))

    def _array(self, name: str, value: Any) -> Array:
        """A copy, since engines reuse their buffers."""
        refusal = InputError(f"{self.label} returned {type(value).__name__} for {name}. Return a numpy array.")
        try:
            is_container = isinstance(value, list) and value and isinstance(value[0], dict | np.ndarray)
            array = np.asarray(as_tensor(value) if is_container else value).copy()
        except (ValueError, TypeError, RuntimeError) as error:
            raise refusal from error
        if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
            raise refusal
        return array
