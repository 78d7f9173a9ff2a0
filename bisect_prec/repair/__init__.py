"""Searches that start from a finding: for the nodes to keep wide, and for a smaller case."""
