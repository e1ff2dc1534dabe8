"""The main job, across real processes."""

import numpy as np
import pytest

from tests.tasks import rows_of

SIZES = {"a": 10, "b": 25, "c": 70}


def test_unequal_sites_take_the_steps_of_pooled_gradient_descent(lab):
    job = {"name": "job", "rounds": 5, "clients": {"min": 3}}
    lab.start_server(job, tokens=True)
    sites = [lab.start_site(name, args={"rows": rows}) for name, rows in SIZES.items()]
    rounds = lab.finish()

    x, y = map(np.concatenate, zip(*(rows_of(*site) for site in SIZES.items()), strict=True))
    w = np.zeros(4)
    for record in rounds:
        w -= 0.1 * x.T @ (x @ w - y) / len(y)
        assert record["metrics"]["loss"] == pytest.approx(np.mean((x @ w - y) ** 2))
        assert (record["clients"], record["examples"]) == (["a", "b", "c"], 105)
    np.testing.assert_allclose(lab.model()["w"], w, rtol=1e-12)
    assert [record["round"] for record in rounds] == [1, 2, 3, 4, 5]
    assert lab.job()["best"]["round"] == 5
    assert (
        lab.model_bytes(version="best") == lab.model_bytes(version=5) != lab.model_bytes(version=4)
    )
    assert [site.exit_status() for site in sites] == [0, 0, 0]
