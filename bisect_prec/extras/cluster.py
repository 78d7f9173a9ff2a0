"""Screening on a Dask cluster. The model goes to each worker once, also to one that joins later."""

import copyreg
import uuid
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ..analysis.case import Study
from ..analysis.locate.screen import BatchResult, Results, in_order, run_batch
from ..base.numerics.formats import FORMATS, Format
from ..data.dataset import Batch
from ..errors import InputError
from ..graph.model import Weight
from ..graph.runtime.kernels import Kernels
from ..graph.runtime.rounded import RoundedKernels
from ..reference.engine import Reference
from ..reference.loading import import_user_code

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask. Install bisect-prec with its dask extra.") from error

_CONNECT_SECONDS = 10


def _format_named(name: str) -> Format:
    return FORMATS[name]


# What goes to a worker. It may not see the weights' file, formats are compared by identity, and sessions stay here.
copyreg.pickle(Weight, lambda weight: (Weight.of, (weight.read(),)))
copyreg.pickle(Format, lambda fmt: (_format_named, (fmt.name,)))
copyreg.pickle(Kernels, lambda kernels: (Kernels, (kernels.model, kernels.libraries)))
copyreg.pickle(Reference, lambda reference: (Reference, (reference.kernels, reference.seed)))
copyreg.pickle(RoundedKernels, lambda rounded: (RoundedKernels, (rounded.kernels, rounded.precision)))


class _HoldsBench(distributed.WorkerPlugin):
    def __init__(self, study: Study, plugins: Sequence[str]) -> None:
        self.study, self._plugins = study, plugins

    def setup(self, worker: Any) -> None:
        for plugin in self._plugins:
            import_user_code(plugin)


def _run_on_worker(key: str, batch: Batch) -> BatchResult:
    return run_batch(distributed.get_worker().plugins[key].study, batch)


def run_on_cluster(address: str, plugins: Sequence[str], study: Study, batches: Iterable[Batch]) -> Results:
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
    key = f"bisect-prec-{uuid.uuid4().hex}"
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            client.register_plugin(_HoldsBench(study, plugins), name=key)
        except Exception as error:
            raise InputError(
                f"The cluster at {address} has no worker that can take the model: {error}. "
                "Start workers with the same version of bisect-prec."
            ) from error
        try:
            executor, threads = client.get_executor(pure=False), sum(client.nthreads().values())
            yield from in_order(batches, executor, partial(_run_on_worker, key), threads)
        except distributed.KilledWorker as error:
            raise InputError("A batch killed several workers in turn. Try a smaller --batch-size.") from error
        finally:
            client.unregister_worker_plugin(key)
