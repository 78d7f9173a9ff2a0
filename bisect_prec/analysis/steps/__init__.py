"""Judging a program step by step, and choosing the steps to search."""
