"""One site's third of MNIST."""

import numpy as np

SITES = 3


def load_shard(path, shard):
    """Its training and test rows, as (images, labels). Pixels run from 0 to 1."""
    with np.load(path) as rows:
        parts = [(rows[f"x_{part}"], rows[f"y_{part}"]) for part in ("train", "test")]
    return [(x[shard::SITES] / np.float32(255), y[shard::SITES].astype(np.int64)) for x, y in parts]
