"""Operators whose derivative is zero: they decide, count or draw, or read only sizes."""

from ..registry import ML, Array
from .rules import Backward, Point, derivative

STANDARD = (
    "And ArgMax ArgMin Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Ceil "
    "ConstantOfShape Equal EyeLike Floor Greater GreaterOrEqual HammingWindow HannWindow Hardmax IsInf IsNaN Less "
    "LessOrEqual Multinomial NonMaxSuppression NonZero Not Or RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike Round Shape Sign Size TfIdfVectorizer Xor"
).split()
CLASSICAL = (
    "Binarizer CategoryMapper LabelEncoder OneHotEncoder TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"
).split()


@derivative(*STANDARD, slots=())
@derivative(*CLASSICAL, domain=ML, slots=())
def zero(at: Point, *inputs: Array) -> Backward:
    return lambda g: {}
