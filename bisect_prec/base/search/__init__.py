"""Searches over a probe function. They know nothing of graphs, and are tested with fake probes."""
