"""The interactive view of a report. Only its background jobs load the model."""

from .app import Explorer

__all__ = ["Explorer"]
