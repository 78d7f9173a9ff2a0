"""ACETONE's debug file, converted to a recording."""
