"""Changes to the graph that remove a fault, so that its nodes need not stay wide.

`rules` lists them, and `choose` picks those that the faults call for and checks them in float64.
"""

from .choose import Rewrite, can_rewrite, rewritten

__all__ = ["Rewrite", "can_rewrite", "rewritten"]
