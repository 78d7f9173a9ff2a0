"""Checking a graph's gradient output against central differences."""
