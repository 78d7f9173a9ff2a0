"""Findings and caveats as sentences. Nothing here decides anything."""
