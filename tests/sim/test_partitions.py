import numpy as np
import pytest

from fl_client import Context
from fl_shared.errors import ConfigError
from fl_sim import partition

LABELS = np.random.default_rng(0).permutation(np.arange(3000) % 10)


def parts(kind, count=10, labels=LABELS, **options):
    contexts = (Context("any", index=index, count=count) for index in range(count))
    return [partition(labels, context, kind, **options) for context in contexts]


def shares(split, labels=LABELS):
    """Each client's share of each class."""
    counts = np.array([np.bincount(labels[rows], minlength=10) for rows in split])
    return counts / counts.sum(0)


@pytest.mark.parametrize("count", [1, 7, 1000])
@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_every_row_goes_to_one_client_and_none_is_left_empty(kind, count):
    split = parts(kind, count, **({"alpha": 0.01} if kind == "dirichlet" else {}))
    assert sorted(np.concatenate(split)) == list(range(3000))
    assert min(map(len, split)) >= 2


def test_iid_parts_are_equal_and_mixed():
    split = parts("iid", labels=np.sort(LABELS))
    assert {len(rows) for rows in split} == {300}
    assert np.abs(shares(split, np.sort(LABELS)) - 0.1).max() < 0.06


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    found = np.var([shares(parts("dirichlet", alpha=alpha, seed=seed)) for seed in range(20)])
    assert found == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_shards_give_each_client_at_most_two_classes():
    split = parts("shards", 100)
    assert {len(rows) for rows in split} == {30}
    assert {len(set(LABELS[rows])) for rows in split} == {1, 2}


@pytest.mark.parametrize("kind", ["dirichlet", "shards"])
def test_a_test_set_splits_as_its_training_set_does(kind):
    test = np.arange(1000) % 10
    np.testing.assert_allclose(shares(parts(kind, labels=test), test), shares(parts(kind)), 0, 0.02)


def test_labels_of_any_kind_and_the_seed():
    words = [f"class {label}" for label in LABELS]
    for labels in (words, np.array(words, object), LABELS[:, None] * 0.5):
        assert np.array_equal(parts("dirichlet", labels=labels)[3], parts("dirichlet")[3])
    assert not np.array_equal(parts("iid", seed=1)[0], parts("iid")[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kind": "dirchlet"}, "did you mean 'dirichlet'"),
        ({"kind": "dirichlet", "alpha": 0}, "alpha: Input should be greater than 0"),
        ({"kind": "iid", "alpha": 1}, "unknown key 'alpha'"),
        ({"kind": "iid", "count": 3001}, "too few for 3001 clients"),
        ({"kind": "shards", "shards": 400}, "lower shards"),
        ({"kind": "iid", "labels": np.eye(20)}, "one label for each row"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        parts(**arguments)
