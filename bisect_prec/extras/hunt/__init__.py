"""Searching for an input that fails."""
