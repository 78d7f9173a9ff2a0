"""Quantising a whole model with onnxruntime's quantisers, and finding the options that meet a tolerance."""
