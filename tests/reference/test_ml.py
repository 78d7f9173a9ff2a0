"""The ai.onnx.ml operators, other than trees, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from bisect_prec.errors import NodeError

from .differential import Case, checked_outputs, integers, normal
from .single_node import run_onnxruntime

X = normal(40, 3)
WORDS = np.array([["b", "z"], ["a", "c"]], object)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def ml(op, *inputs, **keywords):
    return Case(f"ai.onnx.ml:{op}", *inputs, **keywords)


def floats(count, seed=1):
    return normal(count, seed=seed).tolist()


def linear_classifier(columns, **attributes):
    weights = {"coefficients": floats(3 * columns), "intercepts": floats(columns)}
    return ml("LinearClassifier", X, outputs=2, **weights, **attributes)


def svm_classifier(classes, kernel="RBF", probabilities=False, **attributes):
    counts, pairs = [2, 3, 1, 2][:classes], classes * (classes - 1) // 2
    if probabilities:
        attributes |= {"prob_a": floats(pairs, 2), "prob_b": floats(pairs, 3)}
    return ml(
        "SVMClassifier",
        X,
        outputs=2,
        classlabels_strings=list("wxyz")[:classes],
        coefficients=floats((classes - 1) * sum(counts)),
        kernel_params=[0.3, 0.5, 3.0],
        kernel_type=kernel,
        rho=floats(pairs, 4),
        support_vectors=floats(3 * sum(counts), 5),
        vectors_per_class=counts,
        **attributes,
    )


def linear_svm_classifier(coefficients):
    labels = [4, 5, 6][: len(coefficients) // 3]
    attributes = {"coefficients": coefficients, "rho": [0.1], "kernel_params": [0.0] * 3}
    return ml("SVMClassifier", X, outputs=2, classlabels_ints=labels, **attributes)


def svm_regressor(**attributes):
    return ml("SVMRegressor", X, coefficients=floats(3), rho=[0.2], kernel_params=[0.3, 0.5, 2.0], **attributes)


SMOOTH = {
    "Scaler": ml("Scaler", X, offset=floats(3), scale=floats(3, 2)),
    "Scaler, one scale": ml("Scaler", X[0], offset=[0.1], scale=[3.0]),
    **{f"Normalizer {norm}": ml("Normalizer", X, norm=norm) for norm in ("MAX", "L1", "L2")},
    "Imputer": ml("Imputer", np.where(X > 1, np.nan, X), imputed_value_floats=floats(3), replaced_value_float=np.nan),
    "ArrayFeatureExtractor": ml("ArrayFeatureExtractor", X, np.array([[2], [0]])),
    "FeatureVectorizer": ml("FeatureVectorizer", X, X, X, inputdimensions=[2, 3, 5]),
    **{
        f"LinearRegressor {targets} {transform}": ml(
            "LinearRegressor",
            X,
            targets=targets,
            coefficients=floats(3 * targets),
            intercepts=floats(targets),
            post_transform=transform,
        )
        for targets in (1, 3)
        for transform in TRANSFORMS
    },
    **{
        f"LinearClassifier {columns} {transform}": linear_classifier(
            columns, classlabels_ints=[7, 5, 9][: max(columns, 2)], post_transform=transform
        )
        for columns in (1, 2, 3)
        for transform in TRANSFORMS
    },
    "SVMRegressor without vectors": svm_regressor(),
    **{
        f"SVMRegressor {kernel}": svm_regressor(kernel_type=kernel, n_supports=3, support_vectors=floats(9))
        for kernel in KERNELS
    },
    **{f"SVMClassifier {kernel}": svm_classifier(4, kernel) for kernel in KERNELS},
    **{
        f"SVMClassifier {classes} {transform}": svm_classifier(classes, post_transform=transform)
        for classes in (2, 3)
        for transform in TRANSFORMS
    },
    **{f"SVMClassifier {n} probabilities": svm_classifier(n, probabilities=True) for n in (2, 3, 4)},
    "SVMClassifier without vectors": linear_svm_classifier(floats(9)),
    "SVMClassifier without vectors, two classes": linear_svm_classifier(floats(6)),
    "SVMClassifier without vectors, positive": linear_svm_classifier(np.abs(floats(6)).tolist()),
}

CODES = integers(np.int64, -1, 4, 6, 3)
WITH_NAN = np.array([1.5, np.nan, 2, -0.5], np.float32)
DISCRETE = {
    "Scaler of integers": ml("Scaler", CODES, offset=[0.5], scale=[0.1]),
    "Normalizer of zeros": ml("Normalizer", np.zeros(3, np.float32), norm="L2"),
    "Binarizer": ml("Binarizer", X, threshold=float(X[0, 0])),
    "Imputer of integers": ml("Imputer", CODES, imputed_value_int64s=[9], replaced_value_int64=-1),
    "ArrayFeatureExtractor of a vector": ml("ArrayFeatureExtractor", WORDS[0], np.array([1, 1, 0])),
    "FeatureVectorizer of integers": ml("FeatureVectorizer", CODES[0], CODES[1], inputdimensions=[3, 4]),
    "one-class SVM": svm_regressor(one_class=1),
    "CategoryMapper to text": ml("CategoryMapper", CODES, cats_int64s=[3, 1, 3], cats_strings=list("abc")),
    "CategoryMapper from text": ml("CategoryMapper", WORDS, cats_int64s=[3, 1, 2], cats_strings=list("aba")),
    "LabelEncoder 1 from text": ml("LabelEncoder", WORDS, version=1, classes_strings=list("abc")),
    "LabelEncoder 1 to text": ml("LabelEncoder", CODES, version=1, classes_strings=list("abc")),
    "LabelEncoder to floats": ml(
        "LabelEncoder", WORDS, keys_strings=list("aba"), values_floats=floats(3), default_float=9.0
    ),
    "LabelEncoder to text": ml("LabelEncoder", CODES, keys_int64s=[3, 0, 3], values_strings=list("abc")),
    **{
        f"LabelEncoder {version} of NaN": ml(
            "LabelEncoder", WITH_NAN, version=version, keys_floats=[np.nan, 2.0], values_int64s=[5, 6]
        )
        for version in (2, 4)
    },
    "LabelEncoder of tensors": ml(
        "LabelEncoder",
        WORDS,
        version=4,
        keys_tensor=np.array(["a", "b"], object),
        values_tensor=np.array([3, 4], np.int16),
        default_tensor=np.array([7], np.int16),
    ),
    "OneHotEncoder": ml("OneHotEncoder", CODES, cats_int64s=[3, 0, 1]),
    "OneHotEncoder of floats": ml("OneHotEncoder", X, cats_int64s=[-1, 0, 1]),
    "OneHotEncoder of text": ml("OneHotEncoder", WORDS, cats_strings=list("cab")),
}


@pytest.mark.parametrize("name", SMOOTH | DISCRETE)
def test_matches_onnxruntime(name):
    (SMOOTH | DISCRETE)[name].assert_matches_onnxruntime()


@pytest.mark.parametrize("name", SMOOTH)
def test_is_float64(name):
    SMOOTH[name].assert_float64()


def test_binarizer_sees_what_float32_would_round_away():
    case = ml("Binarizer", np.array([1.0, 1 + 1e-11]), threshold=1.0)
    assert case.reference()[0].tolist() == [0, 1]


def test_probit_is_exact_where_onnxruntime_approximates():
    from scipy.stats import norm

    x = np.linspace(0.05, 0.95, 7, dtype=np.float32)[:, None]
    case = ml("LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT")
    case.assert_matches_onnxruntime(tolerance=2e-3)
    np.testing.assert_allclose(norm.cdf(case.reference()[0]), x, rtol=1e-13)


def test_softmax_zero_leaves_zero_scores_out():
    x = np.array([[0, 1, 1]], np.float32)
    identity = np.eye(3).ravel().tolist()
    case = ml("LinearRegressor", x, targets=3, coefficients=identity, post_transform="SOFTMAX_ZERO")
    case.assert_matches_onnxruntime()
    assert case.reference()[0].tolist() == [[0, 0.5, 0.5]]


@pytest.mark.parametrize(
    "case",
    [
        svm_regressor(post_transform="LOGISTIC"),
        linear_classifier(1, classlabels_ints=[0, 1], post_transform="PROBIT"),
    ],
)
def test_modes_without_an_agreed_meaning_are_unchecked(case):
    assert "onnxruntime" in case.unchecked()


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (ml("OneHotEncoder", WORDS, cats_strings=list("abc"), zeros=0), "unknown category 'z'"),
        (ml("ArrayFeatureExtractor", X, np.array([-1])), "negative"),
        (ml("Binarizer", WITH_NAN), "NaN"),
        (ml("Scaler", X, offset=floats(2), scale=floats(2)), "2 scales for 3 features"),
    ],
)
def test_invalid_values_raise(case, reason):
    with pytest.raises(NodeError, match=reason):
        case.reference()


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 2, 9]}, {"classlabels_strings": list("abc")}])
def test_zip_map(labels):
    case = ml("ZipMap", X, **labels)
    assert case.reference() == run_onnxruntime(case.model, case.feeds)


def model_of_a_map(op, entries, attributes):
    types = {str: TensorProto.STRING, int: TensorProto.INT64, float: TensorProto.FLOAT}
    key, value = (types[type(item)] for item in next(iter(entries.items())))
    model = ml(op, X, **attributes).model
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [])))
    return model


@pytest.mark.parametrize(
    ("op", "entries", "attributes"),
    [
        ("DictVectorizer", {"b": 0.5, "z": 2.0}, {"string_vocabulary": list("abc")}),
        ("DictVectorizer", {3: 0.5, 1: 2.0}, {"int64_vocabulary": [1, 2, 3]}),
        *[
            ("CastMap", {2: 1.5, 0: -3.25}, {"cast_to": target, "map_form": form, "max_map": 4})
            for target in ("TO_FLOAT", "TO_INT64", "TO_STRING")
            for form in ("DENSE", "SPARSE")
        ],
    ],
)
def test_operators_on_maps(op, entries, attributes):
    model, feeds = model_of_a_map(op, entries, attributes), {"in0": entries}
    assert checked_outputs(model, feeds)[0].tolist() == run_onnxruntime(model, feeds)[0].tolist()


@pytest.mark.parametrize(
    ("op", "entries", "attributes", "expected"),
    [
        ("DictVectorizer", {"b": 5}, {"string_vocabulary": list("ab")}, np.array([[0, 5]])),
        ("DictVectorizer", {2: "x"}, {"int64_vocabulary": [1, 2]}, np.array([["", "x"]], object)),
        ("DictVectorizer", {2: 1 + 1e-11}, {"int64_vocabulary": [1, 2]}, np.array([[0, 1 + 1e-11]])),
        ("CastMap", {2: "0.1", 0: "-3"}, {"cast_to": "TO_FLOAT"}, np.array([[-3, 0.1]])),
    ],
)
def test_maps_that_onnxruntime_cannot_be_fed(op, entries, attributes, expected):
    (got,) = checked_outputs(model_of_a_map(op, entries, attributes), {"in0": entries})
    np.testing.assert_array_equal(got, expected, strict=True)
