"""Float64 operators of the ai.onnx.ml domain. Importing the package registers them.

The specification leaves much of this domain open, binary classifiers above all. Converters write their
models for onnxruntime, so its choices are followed wherever they are not a matter of precision.
"""

from bisect_prec.reference.ml import features, labels, linear, svm, trees  # noqa: F401
