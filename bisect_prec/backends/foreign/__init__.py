"""Another implementation as the backend: a recording, a Python function or a compiled library."""
