"""Arrays and tables for the user."""
