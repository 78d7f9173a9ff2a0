"""Number formats, tolerances and error statistics. Knows nothing of graphs."""
