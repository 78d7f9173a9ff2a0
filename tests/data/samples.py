"""One failing model with data that every kind of file can hold."""

import base64
import io

import numpy as np

from tests.models import rms_norm

MODEL, FEEDS = rms_norm()
X = np.round(FEEDS["x"])


def findings(report):
    return report.verdict, report.culprit, report.failing_rows, report.outputs


def polygraphy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}
