"""The algorithms on MNIST: with skewed data, with wild sites, and with slow sites.

python benchmarks/algorithms.py mnist.npz [--tables skewed wild slow] [--seeds 0 1 2]
"""

import argparse
from functools import partial

import numpy as np
import torch
from mnist_fedavg import make_task

import fl_sim
from fl_client import TorchTask

CLIENTS, HIDDEN = 20, (64,)
TRAIN = {"steps": 20, "optimizer": {"name": "sgd", "lr": 0.1}}


def on_server(name, **parameters):
    return {"aggregate": {"transforms": [{"name": name, **parameters}]}}


SKEWED = {
    "FedAvg": {},
    "FedAvg, cosine": {"train": {"schedule": "cosine"}},
    "FedProx": {"train": {"gradient_transforms": [{"name": "fedprox", "mu": 0.1}]}},
    "FedAvgM": on_server("momentum", beta=0.7),
    "FedAdagrad": on_server("adagrad", lr=0.03),
    "FedAdam": on_server("adam", lr=0.01),
    "FedYogi": on_server("yogi", lr=0.01),
    "SCAFFOLD": {"train": {"scaffold": True}},
}
RULES = {
    "mean": "mean",
    "median": "median",
    "trimmed_mean": "trimmed_mean",
    "krum": {"name": "krum", "faulty": 4},
    "krum, keep 16": {"name": "krum", "faulty": 4, "keep": 16},
}
PACES = {
    "wait for all": {},
    "timeout of 2 s": {"clients": {"per_round": 10, "timeout": 2}},
    "FedBuff": {"aggregate": {"buffer": {"size": 5, "max_staleness": 30}}},
}


class Wild(TorchTask):
    """Sends its update reversed, and ten times as long."""

    def train(self, round):
        before = [parameter.detach().clone() for parameter in self.model.parameters()]
        examples = super().train(round)
        with torch.no_grad():
            for parameter, start in zip(self.model.parameters(), before, strict=True):
                parameter.copy_(start - 10 * (parameter - start))
        return examples


def run(path, seed, job, alpha, wild=False, **options):
    def factory(context):
        task = Wild if wild and context.index % 5 == 0 else TorchTask
        return make_task(context, path, "dirichlet", HIDDEN, task, alpha=alpha, seed=seed)

    job = job | {"name": "compare", "seed": seed, "train": TRAIN | job.get("train", {})}
    job["evaluate"] = {"metrics": ["accuracy"], **job["evaluate"]}
    # The runs are too short to pay for starting workers.
    return fl_sim.simulate(job, factory, CLIENTS, workers=1, progress=False, **options).rounds


def accuracy(rounds):
    return np.mean([100 * record["metrics"]["accuracy"] for record in rounds if record["metrics"]])


def skewed(run, name):
    job = {"rounds": 50, "clients": {"per_round": 5}, "evaluate": {"every": 2}}
    rounds = run(job | SKEWED[name], alpha=0.1)
    return {"% right in rounds 11-20": accuracy(rounds[10:20]), "in 41-50": accuracy(rounds[40:])}


def wild(run, name):
    job = {"rounds": 10, "clients": {"min": 16}, "aggregate": {"rule": RULES[name]}}
    job["evaluate"] = {"every": 10}
    return {
        "% right with no wild site": accuracy(run(job, alpha=1.0)),
        "with a fifth wild": accuracy(run(job, alpha=1.0, wild=True)),
    }


def slow(run, name):
    job = {"rounds": 200, "clients": {"per_round": 10}}
    job["evaluate"] = {"stop": {"metric": "accuracy", "target": 0.9}}
    rounds = run(job | PACES[name], alpha=1.0, speeds=[1, 0.9, 0.8, 0.7, 0.1])
    has_arrived = rounds[-1]["metrics"]["accuracy"] >= 0.9
    counted = [name for record in rounds for name in record["clients"]]
    return {
        "seconds to 90%": rounds[-1]["started_at"] + rounds[-1]["seconds"]
        if has_arrived
        else np.inf,
        "updates": len(counted),
        "from slow sites": sum(name.endswith(("4", "9")) for name in counted),
    }


TABLES = {"skewed": (skewed, SKEWED), "wild": (wild, RULES), "slow": (slow, PACES)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", help="mnist.npz, as Keras lays it out")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--only", nargs="+", help="the rows to measure; default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for table in args.tables:
        measure, rows = TABLES[table]
        print(f"{table}, as the mean over seeds {args.seeds}:")
        for name in filter(lambda name: name in (args.only or rows), rows):
            runs = [measure(partial(run, args.mnist, seed), name) for seed in args.seeds]
            cells = (f"{title}: {np.mean([r[title] for r in runs]):.1f}" for title in runs[0])
            print(f"  {name:15}", ";  ".join(cells), flush=True)


if __name__ == "__main__":
    main()
