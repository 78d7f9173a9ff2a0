"""onnxruntime, one node or one graph at a time."""
