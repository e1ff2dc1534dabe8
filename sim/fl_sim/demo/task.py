"""The demo's model and data: scikit-learn's handwritten digits, shared out among three sites."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import SGDClassifier

from fl_client import Context, SklearnTask


def load_rows(shard: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """A site's training and held-out rows. Each site has never seen three or four of the digits."""
    pixels, y = load_digits(return_X_y=True)
    # Fixed random features, the same at every site, let a linear model draw curved borders.
    x = RBFSampler(gamma=0.1, n_components=500, random_state=0).fit_transform(pixels / 16)
    rng = np.random.default_rng(0)
    held_out = rng.random(len(y)) < 0.2
    own = (y + rng.integers(1, 3, len(y))) % 3 == shard
    return [(x[rows], y[rows]) for rows in (own & ~held_out, own & held_out)]


def make_task(context: Context, shard: int) -> SklearnTask:
    train_data, val_data = load_rows(shard)
    model = SGDClassifier(loss="log_loss", alpha=1e-5)
    return SklearnTask(model, train_data, val_data, classes=range(10))
