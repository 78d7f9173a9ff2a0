"""Changes to the graph that remove a fault, so that its nodes need not stay wide.

`rules` lists them, and `choose` picks those that the faults call for and checks them in float64.
"""

from .choose import can_rewrite, rewritten

__all__ = ["can_rewrite", "rewritten"]
