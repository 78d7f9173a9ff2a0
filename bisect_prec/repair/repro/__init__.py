"""A folder with a small model that fails as the whole one does."""
