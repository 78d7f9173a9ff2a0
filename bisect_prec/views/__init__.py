"""Ways to show a Report: in the terminal, in the TUI and as HTML."""
