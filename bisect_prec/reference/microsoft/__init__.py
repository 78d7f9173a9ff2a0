"""Float64 operators of the com.microsoft domain. Importing the package registers them.

Where the schemas are silent, these follow onnxruntime's CPU kernels.
"""

from bisect_prec.reference.microsoft import (  # noqa: F401
    attention,
    blockwise,
    diffusion,
    experts,
    fused,
    gated,
    group_query,
    linalg,
    norms,
    qlinear,
    rotary,
)
