"""What is under test: an emulated format, a deployed session, or another implementation."""
