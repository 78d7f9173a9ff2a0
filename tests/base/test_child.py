"""The child process, and what travels to it."""

import copy
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bisect_prec.base.child import Child, Crashed, Raised


def test_values_come_back_as_they_went():
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.empty((0, 2)),
        np.array([["é"]], object),
    ]
    plain = {"bytes": b"\n\0", 7: [None, {"pairs": math.inf}], "path": Path.cwd()}
    got, others = Child().call(copy.copy, [arrays, plain])
    assert others == plain
    for a, b in zip(got, arrays, strict=True):
        assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())


def test_it_goes_on_after_an_error_a_crash_and_a_wait():
    child = Child()
    with pytest.raises(Raised, match=r"math domain error|expected a nonnegative"):
        child.call(math.sqrt, -1)
    with pytest.raises(Crashed, match="exit status 3"):
        child.call(os._exit, 3)
    with pytest.raises(TimeoutError):
        child.call(time.sleep, 100, seconds=0.01)
    assert child.call(math.sqrt, 9) == 3


def test_its_folder_goes_when_the_parent_is_killed(tmp_path):
    parent = "import os; from bisect_prec.base.child import Child; c = Child(); c.call(os.getpid); os._exit(7)"
    done = subprocess.run([sys.executable, "-c", parent], env=os.environ | {"TMPDIR": str(tmp_path)})
    for _ in range(600):
        if not list(tmp_path.iterdir()):
            break
        time.sleep(0.05)
    assert done.returncode == 7
    assert not list(tmp_path.iterdir())
