"""Models as graphs: loading, order, evaluation and rewriting. Knows no operator's arithmetic."""
