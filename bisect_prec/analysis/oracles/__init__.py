"""What is right: the model in float64, or the original that it was converted from."""
