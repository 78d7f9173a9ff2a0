"""Files for the user: repro folders, converted models and arrays."""
