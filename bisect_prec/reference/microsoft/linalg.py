"""Distances and inverses, which Gaussian processes and nearest neighbours use."""

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.registry import MICROSOFT, Array, operator


@operator("CDist", domain=MICROSOFT)
def pairwise_distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    from scipy.spatial.distance import cdist

    if metric not in ("euclidean", "sqeuclidean"):
        raise Unsupported(f"the metric {metric}")
    # scipy subtracts first. The kernel's |a|^2 + |b|^2 - 2ab cancels for points that are close together.
    return cdist(a, b, metric)


@operator("Inverse", domain=MICROSOFT)
def inverse(x: Array) -> Array:
    # A singular matrix is a value to report, not an error: the kernel returns infinities and NaN.
    singular = (np.linalg.slogdet(x).sign == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1]), x)))
