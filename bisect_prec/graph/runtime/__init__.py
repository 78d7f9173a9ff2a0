"""A graph's nodes on onnxruntime's CPU kernels, in this process."""
