"""What is made of an analysis: a model that passes, or a small one that fails."""
