"""What the child process does with onnxruntime. `host.py` is its other side."""

import ctypes
import os
import re
import tempfile
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...graph.model import Values
from ...graph.runtime.sessions import create_session, model_without_nodes, ort_value, reason_of, session_options
from .deployment import CPU, Deployment
from .plugins import devices_of

NOT_STARTED = "did not start: "
# The sessions that were used last stay open, up to these many bytes of weights.
_HELD_BYTES, _SESSION_BYTES = 1 << 30, 256 << 10
_TIMING_SECONDS, _LEAST_TIMINGS, _MOST_TIMINGS = 1.5, 5, 30

_sessions: OrderedDict[int, tuple[Any, int]] = OrderedDict()


def _created(job: dict[str, Any], model: bytes | Path, held: Values, options: Any = None) -> Any:
    deployment = Deployment(**job)
    options, providers = options or _options(job), deployment.providers()
    if deployment.plugin:
        if not (devices := devices_of(deployment.provider, deployment.plugin)):
            raise RuntimeError(f"{NOT_STARTED}it finds no device")
        options.add_provider_for_devices(devices[:1], dict(deployment.options))
        providers = []
    session = create_session(model, options, held, providers, disabled_optimizers=set(deployment.disabled))
    if deployment.provider not in session.get_providers():
        raise RuntimeError(f"{NOT_STARTED}onnxruntime fell back to the CPU")
    return session


def _options(job: dict[str, Any]) -> Any:
    options = session_options(job["level"], job["libraries"], threads=1 if job["is_light"] else 0)
    # Open sessions that wait must leave the cores to the parent.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if job["is_light"]:
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def open_session(number: int, job: dict[str, Any], model: bytes | Path, held: Values, size: int) -> list[Any]:
    """Gives each node's name, operator and provider, and the options that the provider does not list."""
    while _sessions and size + sum(used for _, used in _sessions.values()) > _HELD_BYTES:
        _sessions.popitem(last=False)
    try:
        session = _created(job, model, held)
    except Exception:
        _check_that_it_starts(job)
        raise
    _sessions[number] = session, size + _SESSION_BYTES
    parts = session.get_provider_graph_assignment_info()
    known = session.get_provider_options().get(job["provider"], {})
    # A provider other than the CPU may list none of its options, and then nothing can be said.
    ignored = [key for key in job["options"] if key not in known] if known or job["provider"] == CPU else []
    return [[(node.name, node.op_type, part.ep_name) for part in parts for node in part.get_nodes()], ignored]


def _check_that_it_starts(job: dict[str, Any]) -> None:
    """If a model without nodes does not open either, the model is not at fault."""
    try:
        _created(job | {"libraries": []}, model_without_nodes().SerializeToString(), {})
    except Exception as error:
        # What follows a failed assertion's condition is its message.
        reason = reason_of(error).removeprefix(NOT_STARTED).rpartition(" was false. ")[2].rstrip(".")
        raise RuntimeError(NOT_STARTED + reason) from error


def close_sessions() -> None:
    _sessions.clear()


def run_session(number: int, feeds: Values) -> Values | None:
    """None if the session is not open."""
    if number not in _sessions:
        return None
    _sessions.move_to_end(number)
    return _run(_sessions[number][0], feeds)


def _run(session: Any, given: Values) -> Values:
    wanted, outputs = (*session.get_inputs(), *session.get_overridable_initializers()), session.get_outputs()
    feeds, names = {x.name: given[x.name] for x in wanted if x.name in given}, [output.name for output in outputs]
    if not any(re.match(r"tensor\((bfloat16|float8)", value.type) for value in (*wanted, *outputs)):
        return dict(zip(names, session.run(None, feeds), strict=True))
    # onnxruntime exchanges these types with numpy only as bytes.
    results = session.run_with_ort_values(names, {name: ort_value(x) for name, x in feeds.items()})
    return dict(zip(names, map(_array, results), strict=True))


def _array(value: Any) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype.isbuiltin != 2:
        return np.asarray(value.numpy())
    return np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), dtype).reshape(value.shape())


def optimized(job: dict[str, Any], model: bytes | Path, held: Values) -> list[Any]:
    """The optimisers that onnxruntime says it ran, and its graph after them, if it can save that."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        options, path, stderr = _options(job), Path(folder, "model.onnx"), os.dup(2)
        options.log_severity_level, options.optimized_model_filepath = 1, str(path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        os.dup2(log.fileno(), 2)
        try:
            _created(job, model, held, options)
            graph = path.read_bytes()
        except Exception:  # a provider that compiles its nodes cannot save them
            graph = b""
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        return [re.findall(r"GraphTransformer (\w+) modified", log.read().decode(errors="replace")), graph]


def check(path: Path) -> None:
    onnx.checker.check_model(path, full_check=True)


def timings(job: dict[str, Any], models: Sequence[Any], calls: Sequence[Values]) -> list[list[float]]:
    """For each model, the seconds of one call in each round. They take turns, so that other work slows them alike."""
    _sessions.clear()
    sessions = []
    for model, held in models:
        # As a user's session, but its threads leave the cores to the next one when a call ends.
        options = session_options(job["level"], job["libraries"], threads=0)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = True
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions.append(_created(job, model, held, options))
        _run(sessions[-1], calls[0])
    rounds: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _TIMING_SECONDS
    for count in range(1, _MOST_TIMINGS + 1):
        for session, seconds in zip(sessions, rounds, strict=True):
            start = time.perf_counter()
            for feeds in calls:
                _run(session, feeds)
            seconds.append((time.perf_counter() - start) / len(calls))
        if count >= _LEAST_TIMINGS and time.perf_counter() > deadline:
            break
    return rounds
