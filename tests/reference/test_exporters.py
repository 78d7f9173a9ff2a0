"""Models as skl2onnx and onnxruntime's own tools write them: all nodes checked, and the source's answers."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from .differential import checked_outputs, normal
from .single_node import run_onnxruntime

TRAIN, TEST = normal(90, 4), normal(40, 4, seed=1)
SIGNAL = TRAIN[:, 0] + np.sin(TRAIN[:, 1]) * TRAIN[:, 2]
TEXTS = ["the sum overflows", "a sum of small terms", "rain in the hills", "small hills, no rain"]
TOPICS = ["numbers", "numbers", "weather", "weather"]


def classes(count):
    return np.array(list("abcd"))[np.argsort(np.argsort(SIGNAL)) * count // len(SIGNAL)]


def assert_same_classes(estimator, model, x, feed):
    labels, maps = checked_outputs(model, {"X": feed})
    assert labels.tolist() == estimator.predict(x).tolist()
    probabilities = [[row[label] for label in estimator.classes_] for row in maps]
    # The exported weights are rounded to float32.
    np.testing.assert_allclose(probabilities, estimator.predict_proba(x), atol=1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "classifier",
    [
        RandomForestClassifier(7, random_state=0),
        GradientBoostingClassifier(n_estimators=5, random_state=0),
        LogisticRegression(),
        SVC(probability=True, random_state=0),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_scaler_and_classifier(classifier, count):
    pipeline = make_pipeline(StandardScaler(), classifier).fit(TRAIN, classes(count))
    assert_same_classes(pipeline, to_onnx(pipeline, TRAIN), TEST.astype(np.float64), TEST)


@pytest.mark.parametrize("options", [None, {"optim": "cdist"}], ids=["Scan", "CDist"])
def test_gaussian_process_agrees_to_float64(options):
    train, test = TRAIN.astype(np.float64), TEST.astype(np.float64)
    process = GaussianProcessRegressor(RBF(1.5), alpha=1e-2, optimizer=None).fit(train, SIGNAL)
    (mean,) = checked_outputs(to_onnx(process, train, options=options), {"X": test})
    np.testing.assert_allclose(mean.ravel(), process.predict(test), rtol=0, atol=1e-12)


def test_text_classifier():
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression()).fit(TEXTS, TOPICS)
    # The default locale need not be installed.
    options = {TfidfVectorizer: {"locale": "C"}}
    model = to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 1]))], options=options)
    texts = ["The small sum", "no rain in the sum", "nothing known"]
    assert_same_classes(pipeline, model, texts, np.array(texts, object)[:, None])


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_model_gives_the_float_answer_of_its_stored_weights(form, tmp_path):
    from onnxruntime import quantization

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        network (float[4, 2, 6, 6] x) => (float[4, 3] y) {
            features = Conv <pads = [1, 1, 1, 1]> (x, filters)
            active = Relu(features)
            pooled = GlobalAveragePool(active)
            flat = Flatten(pooled)
            y = MatMul(flat, weights)
        }""")
    # Multiples of 1/64 up to 127/64 lie on the int8 grid, so quantising them loses nothing.
    for name, shape in {"filters": (5, 2, 3, 3), "weights": (5, 3)}.items():
        codes = np.rint(20 * normal(*shape))
        codes.flat[0] = 127
        model.graph.initializer.append(onnx.numpy_helper.from_array(codes / 64, name))
    feeds, source, target = {"x": normal(4, 2, 6, 6)}, tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(model, source)

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(source, target)
    else:
        layout, unsigned = quantization.QuantFormat[form], quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, Calibration(), layout, activation_type=unsigned)
    quantised = onnx.load(target)
    expected = checked_outputs(model, feeds)[0]
    assert np.abs(run_onnxruntime(quantised, feeds)[0] - expected).max() > 1e-4
    np.testing.assert_allclose(checked_outputs(quantised, feeds)[0], expected, rtol=0, atol=1e-12)
