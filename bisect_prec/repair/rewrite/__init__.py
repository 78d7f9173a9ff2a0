"""Changes to the graph that remove a fault, so that its nodes need not stay wide.

`rules` lists them, `choose` picks those that the faults call for, and `check` compares them with the original.
"""

from .choose import Rewritten, can_rewrite, rewritten

__all__ = ["Rewritten", "can_rewrite", "rewritten"]
