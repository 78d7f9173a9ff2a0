"""Who computes: an emulated format, an onnxruntime provider, or another implementation."""
