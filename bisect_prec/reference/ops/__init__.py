"""Float64 operators by family. Importing the package registers the standard ones."""

from bisect_prec.reference.ops import (  # noqa: F401
    activations,
    cast,
    conv,
    elementwise,
    generators,
    indexing,
    linalg,
    norm,
    pool,
    reduce,
    shape,
)
