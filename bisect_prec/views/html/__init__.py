"""A report as one HTML file that needs no network."""

from .page import render_html

__all__ = ["render_html"]
