"""What knows nothing of models: number formats, searches, files and phrases."""
