"""Least squares on unlike clients, as a task and as plain NumPy for the references."""

import numpy as np

import fl_sim
from tests.tasks import Line, rows_of

LR = 0.1


def size_of(name):
    return 10 + 7 * int(name.rpartition("-")[2])


def line(context):
    return Line(context.name, rows=size_of(context.name))


def simulate(factory=line, clients=5, rounds=6, options=None, **job):
    """`cohort` stands for the job's [clients]."""
    job = {"name": "job", "rounds": rounds, "clients": job.pop("cohort", {}), **job}
    return fl_sim.simulate(
        job, factory, clients, **{"workers": 1, "progress": False} | (options or {})
    )


def step_of(name, w, lr=LR):
    """The update of a client that starts from `w`."""
    x, y = rows_of(name, size_of(name))
    return -lr * x.T @ (x @ w - y) / len(y)


def mean_step(names, w):
    return np.average([step_of(name, w) for name in names], 0, list(map(size_of, names)))


def cohorts(result):
    return [record["clients"] for record in result.rounds]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
