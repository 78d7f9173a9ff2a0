"""Which calls of a model make one run: a single one, a stream with a state, or decoding with a cache."""
