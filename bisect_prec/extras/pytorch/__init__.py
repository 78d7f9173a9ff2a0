"""A PyTorch module as the model. Only `module.py` imports torch."""
