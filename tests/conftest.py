import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test processes share the cores, and BLAS threads that wait by spinning would starve each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


import pytest

pytest.register_assert_rewrite("tests.commands")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process. An internal error is raised, and a slow machine shows no progress."""
    from bisect_prec.cli import console, run
    from tests.commands import Finished

    monkeypatch.setenv("BISECT_PREC_DEBUG", "1")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(console, "_LOG_SECONDS", float("inf"))

    def call(*arguments):
        code = run([str(argument) for argument in arguments])
        return Finished(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def webgpu():
    """The options for real WebGPU kernels. `.ci/webgpu` sets them up on a machine without a GPU."""
    from bisect_prec import InputError, analyze
    from tests.models import normal, parse

    try:
        analyze(parse("g (float[4] x) => (float[4] y) { y = Exp(x) }"), normal(4), provider="WebGPU")
    except InputError as error:
        pytest.skip(str(error))
    return {"provider": "WebGPU"}
