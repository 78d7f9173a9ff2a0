"""Folders as Optimum, transformers.js and onnxruntime-genai export them."""
