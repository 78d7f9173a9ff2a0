"""Float64 operators of the ai.onnx.ml domain. Importing the package registers them.

The specification leaves much of this domain open, binary classifiers above all. Converters write their
models for onnxruntime, so its choices are followed there. Its plain faults, such as an approximate
probit, are not copied: they are what the reference is meant to show.
"""

from bisect_prec.reference.ml import features, labels, linear, svm, trees  # noqa: F401
