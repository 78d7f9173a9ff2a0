"""The repair of an exported pipeline: its preprocessing in float64, as the library that it came from computes it."""
