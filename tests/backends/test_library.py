"""Compiled functions of every wrong kind must end in a message, and right ones in a verdict."""

import shutil
import subprocess

import numpy as np
import pytest

import bisect_prec

from ..models import normal, parse

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")

MODEL = parse("g (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=[[1, 0], [2, 0], [0, 3], [0, 4]])
SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#define BODY y[0] = x[0] + 2 * x[1]; y[1] = 3 * x[2] + 4 * x[3];
void single(float *y, const float *x) { BODY }
void twice(double *y, const double *x) { BODY }
void chatty(float *y, const float *x) { BODY puts("row"); fflush(stdout); }
void clipped(float *y, const float *x) { BODY if (x[0] > 50) y[0] = 50; }
void lazy(float *y, const float *x) { if (x[0] < 50) { BODY } }
void widens(double *y, const float *x) { BODY }
void narrows(float *y, const double *x) { BODY }
void one_double(double *y, const double *x) { y[0] = x[0] + x[3]; }
void three(float *y, const float *x) { BODY y[2] = 1; }
void swapped(const float *x, float *y) { BODY }
void counts(float *y, const float *x) { static int calls; BODY y[0] += calls++; }
void crashes(float *y, const float *x) { BODY if (x[0] > 50) *(volatile int *)0 = 1; }
void exits(float *y, const float *x) { exit(0); }
void hangs(float *y, const float *x) { for (;;); }
"""


@pytest.fixture(scope="module")
def analyze(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-x", "c", "-o", "lib.so", "-"], input=SOURCE.encode(), cwd=folder, check=True
    )
    x = normal(10_000, 4)
    x[[70, 9_999], 0] = 100
    return lambda symbol, **options: bisect_prec.analyze(MODEL, x, against=f"{folder}/lib.so:{symbol}", **options)


@pytest.mark.parametrize("symbol", ["single", "twice", "twice:double", "chatty"])
def test_a_right_function_passes(analyze, symbol, capfd):
    report = analyze(symbol)
    assert (report.verdict, report.rows, capfd.readouterr().out) == ("pass", 10_000, "")


@pytest.mark.parametrize("batch_size", [None, 999])
def test_failing_rows_count_across_batches(analyze, batch_size):
    report = analyze("clipped", batch_size=batch_size)
    assert (report.failing_rows, report.comparison.explanation) == ((70, 9_999), "logic")


def test_a_row_left_unwritten_fails(analyze):
    report = analyze("lazy")
    assert report.failing_rows == (70, 9_999)
    assert np.isnan(report.outputs[0].worst.got)


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("widens", "seems to read only those of 4 floats"),
        ("narrows", "reads beyond 4 floats"),
        ("one_double", "reads beyond 4 floats"),
        ("twice:float", "writes 16 bytes for a row"),
        ("twice:half", "float or double, not half"),
        ("three", "writes 12 bytes for a row"),
        ("swapped", "writes 0 bytes for a row"),
        ("counts", "different results for the same row"),
        ("crashes", r"crashed \(Segmentation fault\) on a row from 0 to 4,095"),
        ("exits", "exited with status 0"),
        ("absent", "undefined symbol: absent"),
        ("", "Name the library's function"),
    ],
)
def test_a_wrong_function_is_refused(analyze, symbol, message):
    with pytest.raises(bisect_prec.InputError, match=message):
        analyze(symbol)


def test_a_function_that_hangs_is_stopped(analyze):
    with pytest.raises(bisect_prec.InputError, match="gave no answer"):
        analyze("hangs", budget=0.5)
