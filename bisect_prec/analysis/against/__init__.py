"""The steps of a comparison with another implementation. `analysis.compare` runs them."""
