"""A million rows of CSV through a scikit-learn pipeline: python -m tests.benchmarks.tables"""

import os
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.measure import in_child, product, show


def customers(rows, seed):
    import pandas as pd

    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Rome", "Zürich"], rows),
            "signed_up": 1_700_000_000 + rng.integers(0, 300_000, rows),
            "income": np.where(rng.random(rows) < 0.05, np.nan, rng.lognormal(10.5, 0.6, rows).round(2)),
            "age": rng.integers(18, 90, rows),
        }
    )
    score = np.sin(frame.signed_up / 9000) + (frame.age - 50) / 30 + (frame.city == "Rome") + rng.normal(size=rows)
    return frame.assign(label=(score > 0).astype(int))


def pipeline(folder, rows):
    """An imputer, a scaler, a one-hot encoder and 60 trees, exported with a ZipMap as by default."""
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers, training = ["age", "income", "signed_up"], customers(3000, seed=0)
    scaled = make_pipeline(SimpleImputer(), StandardScaler())
    features = make_column_transformer((scaled, numbers), (OneHotEncoder(), ["city"]))
    model = make_pipeline(features, GradientBoostingClassifier(n_estimators=60, max_depth=4, random_state=0))
    model.fit(training[[*numbers, "city"]], training.label)
    types = [*((name, FloatTensorType([None, 1])) for name in numbers), ("city", StringTensorType([None, 1]))]
    Path(folder, "model.onnx").write_bytes(to_onnx(model, initial_types=types).SerializeToString())
    data = customers(int(rows), seed=1)
    data.to_csv(Path(folder, "data.csv"), index=False)
    np.savez(
        Path(folder, "library.npz"), output_label=model.predict(data), output_probability=model.predict_proba(data)
    )


def measure(what, *arguments):
    before = sum(os.times()[2:4])
    cost = product(*arguments, "--rtol", "0", "--atol", "1e-3", code=1)
    figure = f"{cost}, {sum(os.times()[2:4]) - before:.1f} s of CPU"
    show(what, figure, "20 s, 600 MB", cost.seconds < 20 and cost.megabytes < 600)


if __name__ == "__main__":
    from tests.benchmarks import tables

    with tempfile.TemporaryDirectory() as scratch:
        in_child(tables.pipeline, scratch, 1_000_000)
        files = Path(scratch, "model.onnx"), Path(scratch, "data.csv")
        measure("A million rows of CSV", *files)
        measure("The same, with --truth", *files, "--truth", Path(scratch, "library.npz"))
