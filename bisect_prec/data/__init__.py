"""From the user's files and arrays to batches of feeds."""
