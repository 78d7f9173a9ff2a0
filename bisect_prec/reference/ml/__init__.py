"""Float64 operators of the ai.onnx.ml domain. Importing the package registers them."""
