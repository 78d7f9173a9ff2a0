"""Whether rounding explains another implementation's tensors, or its logic differs."""
