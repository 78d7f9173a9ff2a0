"""Screening on a Dask cluster. The model goes to each worker once, also to one that joins later."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..data.dataset import Batch
from ..errors import InputError
from ..experiment import Bench
from ..locate.screen import BatchResult, Runner, run_batch
from ..reference.loading import import_user_code, load_operators

try:
    import distributed
except ImportError as error:
    raise InputError("--scheduler needs Dask. Install bisect-prec with its dask extra.") from error

_CONNECT_SECONDS = 10


class _HoldsBench(distributed.WorkerPlugin):
    def __init__(self, bench: Bench, plugins: Sequence[str]) -> None:
        self.bench, self._plugins = bench, plugins

    def setup(self, worker: Any) -> None:
        load_operators(["ai.onnx.ml", "com.microsoft"])
        for plugin in self._plugins:
            import_user_code(plugin)


def _run_on_worker(key: str, batch: Batch) -> BatchResult:
    return run_batch(distributed.get_worker().plugins[key].bench, batch)


@contextmanager
def cluster_runner(bench: Bench, address: str, plugins: Sequence[str]) -> Iterator[Runner]:
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
    key = f"bisect-prec-{uuid.uuid4().hex}"
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
            client.register_plugin(_HoldsBench(bench, plugins), name=key)
        except Exception as error:
            raise InputError(
                f"The cluster at {address} has no worker that can take the model: {error}. "
                "Start workers with the same version of bisect-prec."
            ) from error
        try:
            yield client.get_executor(pure=False), partial(_run_on_worker, key), sum(client.nthreads().values())
        except distributed.KilledWorker as error:
            raise InputError("A batch killed several workers in turn. Try a smaller --batch-size.") from error
        finally:
            client.unregister_worker_plugin(key)
