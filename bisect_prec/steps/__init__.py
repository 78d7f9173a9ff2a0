"""Models that run in steps: streams with a state, and language models with a cache."""
