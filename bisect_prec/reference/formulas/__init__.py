"""What a kernel does inside, as steps that can each be rounded.

A formula takes an `Arithmetic`, then the node's inputs and attributes as its operator does. Each step is a standard
operator of opset 18, so the same formula can be run or written into a repro. The arithmetic orders the sums.
"""

from . import attention, boxes, norms, products, reductions  # noqa: F401
from .arithmetic import OPSET, Arithmetic, Operand, Order, Term, WideStep, formula_of

__all__ = ["OPSET", "Arithmetic", "Operand", "Order", "Term", "WideStep", "formula_of"]
