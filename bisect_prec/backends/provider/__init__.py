"""The real kernels of an onnxruntime provider."""
