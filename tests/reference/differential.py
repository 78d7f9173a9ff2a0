"""One node, run by the reference and by onnxruntime."""

import numpy as np
from onnx import helper, numpy_helper

from bisect_prec.reference import run_reference

from .single_node import run_onnxruntime


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(dtype, low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True).astype(dtype)


def checked_outputs(model, feeds):
    run = run_reference(model, feeds)
    assert run.unchecked == {}
    return [run.outputs[output.name] for output in model.graph.output]


class Case:
    """A node and its inputs. `op` is "domain:Name" outside the default domain; None omits an input.

    Only the inputs at the positions in `fed` are graph inputs. The others are weights.
    """

    def __init__(self, op, *inputs, outputs=1, version=None, fed=(0,), **attributes):
        domain, _, name = op.rpartition(":")
        names = ["" if x is None else f"in{slot}" for slot, x in enumerate(inputs)]
        wanted = range(outputs) if isinstance(outputs, int) else outputs
        results = [f"out{slot}" if slot in wanted else "" for slot in range(max(wanted) + 1)]
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[key] = numpy_helper.from_array(value)
        given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        self.feeds = {names[slot]: given.pop(names[slot]) for slot in fed}
        graph = helper.make_graph(
            [helper.make_node(name, names, results, "node", domain=domain, **attributes)],
            "case",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in self.feeds.items()
            ],
            [helper.make_empty_tensor_value_info(result) for result in results if result],
            [numpy_helper.from_array(x, name) for name, x in given.items()],
        )
        versions = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}
        versions[domain] = version or versions[domain]
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def reference(self):
        return checked_outputs(self.model, self.feeds)

    def unchecked(self):
        return run_reference(self.model, self.feeds).unchecked["node"]

    def assert_matches_onnxruntime(self, tolerance=2e-5, steps=0):
        """Floats agree to the tolerance. Integers are equal, or a few of them are `steps` apart."""
        for got, expected in zip(self.reference(), run_onnxruntime(self.model, self.feeds), strict=True):
            assert got.shape == expected.shape
            if expected.dtype.kind == "f":
                assert got.dtype == np.float64
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
            elif steps:
                assert got.dtype == expected.dtype
                assert np.abs(got.astype(int) - expected).max() <= steps
                assert np.mean(got != expected) < 0.02
            else:
                np.testing.assert_array_equal(got, expected, strict=True)

    def assert_float64(self):
        """A change of 1e-11 in the input moves the first float output 1e-4 as far as one of 1e-7 does.

        Any float32 step between the two would lose the small change, or turn it into a jump of 1e-8.
        """
        name, x = next((name, x) for name, x in self.feeds.items() if x.dtype.kind == "f")
        direction = np.random.default_rng(1).standard_normal(x.shape)

        def output(step):
            results = checked_outputs(self.model, self.feeds | {name: x + step * direction})
            return next(y for y in results if y.dtype.kind == "f")

        start = output(0.0)
        fine, coarse = (output(1e-11) - start) / 1e-11, (output(1e-7) - start) / 1e-7
        assert np.abs(fine - coarse).max() < 1e-2 * np.abs(coarse).max()


def ms(op, *inputs, **keywords):
    return Case(f"com.microsoft:{op}", *inputs, **keywords)
