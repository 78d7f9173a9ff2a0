"""The numbers that decide a verdict or a cause, each with its reason.

Read them as `thresholds.NAME` when they are needed, never at import, so that a test can halve and double each.
A number that only follows from a formula or a format, or that only shapes a sentence, stays with its code.
"""

# The default verdict. Its limits for each format are the table `LIMITS` of judge/soundness.py.

PROBABILITY_FLOOR = 0.01
"""Decisions are seldom taken on smaller probabilities, and every 16-bit softmax loses its far tail."""
NO_DIGIT_LEFT = 0.75
"""A value that is off by this share of itself has no digit left. One that became zero is off by 1."""
FALSE_SCALE = 1e-3
"""How often a sound output may have a row or a column that seems to have a scale of its own."""
FEW_FOR_A_SCALE = 8
FALSE_SCALE_AMONG_FEW = 0.02
"""Fewer distinct values show no scale, so among them a large relative error fails more readily."""
LARGE_ROW = 0.9001
"""The quantile of the rows' sizes that stands for an output's scale. It is no round share, so that repeating the
rows cannot tip it from one row to the next."""
SPREAD_ERROR = 4
"""The spread of n values is uncertain by about 1 / sqrt(n) of itself. It is given this many times that."""
CLIPPED_EVIDENCE = 4
"""The values of a line that is partly zero are the tip of a wider one. They count by their share to this power."""
CONSTANT_LINE = 1e-12
"""A spread this far below its mean is float64's rounding of equal values."""
ZERO_ON_PAPER = 1e-14
"""A value this far below its neighbours or its terms is float64's own rounding of zero."""
COLUMN_GAP = 30
"""After a Relu, a column has a scale of its own only with no other column within this factor above it."""
MASK_CLUSTER = 4
MASK_GAP = 100
"""Mask constants lie within the first factor of each other, and the second above all other values."""
MASK_BEYOND_NOISE = 1e-20
"""The ones of an identity matrix stand 1e16 above float64's noise. What stands higher than this is a mask again."""
WIDE_VECTOR = 64
DEAD_CHANNEL = 1e-4
DEAD_CHANNEL_SLACK = 5
"""Training leaves a few channels of a wide vector this far below the median, where nothing reads them. They may be
off by this many times the limit, short of ruin."""
LOST_SHARE = 0.05
LOST_BY_CHANCE = 2
"""Noise of e turns about e of the values into zero. Whatever the format, this share may be, and this many more."""
LOST_FROM = 1e-6
LOST_UP_TO = 0.5
"""In root mean squares of its column, or as a probability. Smaller values are a tail, which sound models lose too.
If larger ones are lost, the whole column is small, and is judged as a column."""
FEW_COLUMNS = 8
"""Fewer columns are different quantities, such as a mean and a deviation. More are samples of one."""

# The default tolerance of an element

INT8_RTOL = 0.1
"""About 20 dB. One int8 rounding of normal data is 0.01."""
FEW_ELEMENTS = 16
"""Fewer say little of their tensor's scale, so that of its terms is taken."""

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

# The search for faults

MORE_THAN_NOISE = 1.5
"""Two draws of the same noise differ by less than this factor."""
FAULT_BEGINS = 0.1
FAULT_LEADS = 0.5
"""Noise can fail a tight tolerance long before a fault, so the search also looks for these shares of the error."""
LONG_PATH = 8
"""Once a cure has grown past this many nodes, all that feed its magnifier are cured at once, which saves rounds."""
OPTIMIZER_CURED = 0.1
"""Turning optimisers off redraws all the noise, so it is a cure only if this share of the error is left."""

# Shares

UNEXPLAINED = 0.5
"""The linear picture holds while the nodes account for the error to within this share."""
EFFECT_OVER_WHOLE = 4
"""Others can cancel some of a node's effect. One that is this many times the whole error comes from the cut."""
NEAR_THE_REFERENCE = 0.1
"""Up to this relative error, the reference's magnitudes say what one rounding of the backend is."""

# Rows

ROW_UNCHANGED = 1e-9
"""Far above float64's noise, and low enough to see one row's share of a mean over a million."""
ROW_UNCHANGED_IN_FLOAT32 = 1e-4
"""Above float32's noise, for a reference with operators that only onnxruntime has."""

# Doubt about the reference

TYPED_BY_HAND = 4096
"""Constants are typed by people in small tensors. The values of one with more elements were computed."""
ROUND_BUT_FOR = 0.01
"""A large tensor is an exact table if all but this share of it are round numbers."""

# Beside an original model

SAME_TENSOR = 0.01
"""Two float64 tensors within this relative distance may be one, after its weights were rounded to 8 bits or more."""
ROUNDED_STEPS = 1
"""A stored weight within this many steps of the original is a rounding. Some converters truncate."""
BEYOND_LAST_BITS = 2
"""Flipping half of the last bits does 2.4 times what rounding does. A conversion must do this many times more."""
REPRODUCED = 0.1
"""A change to the original explains a difference if it leaves less than this share of it."""

# Beside another implementation

KERNELS_DIFFER = 8
"""Sound float32 kernels differ from each other by a few times in their error."""
TRIAL_SLACK = 3
"""A few trials see less than the worst case."""
USUAL_KERNEL = 8
"""In roundings. A float32 kernel rounds several times inside, where one for a narrow format works in float32."""
POOR_KERNEL = 16
POOR_NARROW_KERNEL = 4
"""A fast approximation is up to this many times worse than the usual kernel. Beyond that, the logic differs."""
ALIKE_TERMS = 1 / 32
"""In a sum of terms that are alike, this share of the roundings goes one way."""
COARSEST_STEP = 0.25
"""A trial grid keeps at least two bits of each value."""
EXACT_UP_TO = 256
"""Whole numbers up to here are exact in every format, and may be exponents or masks."""
RUINED = 0.25
"""Where rounding alone gives this relative error, no digit is left to testify against the logic."""
FEW_VALUES = 16
"""Fewer different values than this can show a pattern by chance."""
WIDESPREAD = 0.5
"""A narrower format inside a kernel disturbs more than this share of the elements."""
HIDDEN_FORMAT = 4
"""Such a kernel may be this many times as far off as the exact operator between that format's roundings."""
WRONG_ON_GRIDS = 0.1
"""Codes that go either way at a tie stay under this relative L2 error."""
SAME_VALUES = 100
SAME_VALUES_AT_MOST = 1e-3
"""Sorted values within this many roundings, and this relative error, are the same ones in another order."""
SMOOTH_ERROR = 0.2
"""The squared differences of neighbouring errors are twice their squares for noise, and near 0 for a wrong curve."""
HARMLESS_LAYER = 0.1
"""A layer whose own error is under this share of the tolerance is passed over."""

# Inside the kernels of a target that was not asked for

RUINED_INSIDE = 0.1
"""A node's own relative error from which no model is likely to pass. Less is left to a run with that target."""
NEAR_OVERFLOW = 4
"""A sum grows by this much with an image of twice the width, so one that comes this near the limit is no safer."""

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
GRID_MAGNIFIED = 4
"""A difference that magnifies a grid's rounding this many times costs it two of its eight bits, and is named."""
MOSTLY_UNUSED = 0.5
"""A grid whose values span less than this share of it wastes a bit, so it was calibrated on other data."""

# Steps.

SAME_LOGITS = 1e-4
"""Float64 in steps and in one pass differ by far less than this relative error, and so does a float32 session."""
