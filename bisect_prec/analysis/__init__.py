"""The searches, and the explanations of what they find."""
