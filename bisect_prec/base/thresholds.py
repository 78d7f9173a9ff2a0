"""The numbers that decide a verdict or a cause, each with its reason.

Read them as `thresholds.NAME` when they are needed, never at import, so that a test can halve and double each.
A number that only follows from a formula or a format, or that only shapes a sentence, stays with its code.
"""

# Counterfactual runs

CURED = 0.5
"""A change is a cure if it leaves less than this share of the error: the mechanism is then most of it."""

# A fault, or one rounding among many

BROKEN_WHOLE = 64
BROKEN_PART = 320
"""In roundings of the outputs, for a whole output and for a part of it. A whole sound network stays under these."""
BROKEN_WHOLE_AT_MOST = 0.5
BROKEN_PART_AT_MOST = 0.75
"""In a format with few digits those come to more than 100%, which even an output of zeros would pass."""
ORDINARY_NODE = 16
"""In roundings of the outputs. One node of a sound network stays under this."""
MOST_OF_THE_ERROR = 0.5
"""The share of the squared error from which one node outweighs all the others together."""
GRID_ROUNDOFF = 2.0**-8
"""One rounding of a quantised model: half a step of an 8-bit grid, for a value at the grid's end."""

# The causes

MAGNIFIER_GAIN = 0.4
"""The magnifier is the first node whose gain is above the whole path's to this power, so two equal ones count."""
JUMP_OFF_CENTRE = 0.9
"""Halfway between two inputs, a slope is 0 off the centre of its two results, and a jump is 1."""
MASK_CONSTANT = 1e8
"""No trained weight is this far below zero, and masks are -1e9 or a type's lowest number."""
SWAMPED = 32
"""A term this many times smaller than the other loses five bits in their sum."""
TERMS_LOST = 0.25
"""One of many roundings is an absorption only if the median small term loses this share of itself."""
KERNEL_ULPS = 4
"""A sound kernel rounds a few times inside."""
KERNEL_CONDITION = 16
"""An ill-conditioned operator may miss by this many times what one rounding of its inputs does."""
MASK_APART = 100
"""Values this many times below all the others of their tensor come from a mask."""
MOSTLY_CLIPPED = 0.5
"""The share of a grid's loss from which its range is to blame, and not its step."""
MOSTLY_UNUSED = 0.5
"""A grid whose values span less than this share of it wastes a bit, so it was calibrated on other data."""
