"""The MNIST experiment of McMahan et al. 2017: rounds until 97% of the test set is right.

python benchmarks/mnist_fedavg.py mnist.npz [--splits iid shards]
"""

import argparse
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_sim
from fl_client import TorchTask

PAPER = {"iid": 87, "shards": 664}
RATES = {"iid": 0.2, "shards": 0.1}


@cache
def load(path, part):
    with np.load(path) as file:
        return file[f"x_{part}"].reshape(-1, 784), file[f"y_{part}"].astype(np.int64)


def dataset(path, part, context, kind, **options):
    x, y = load(path, part)
    rows = fl_sim.partition(y, context, kind, **options)
    return TensorDataset(torch.from_numpy(x[rows]) / 255, torch.from_numpy(y[rows]))


def network(hidden=(200, 200)):
    layers = [(nn.Linear(*widths), nn.ReLU()) for widths in pairwise((784, *hidden))]
    return nn.Sequential(*sum(layers, ()), nn.Linear(hidden[-1], 10))


def make_task(context, path, kind="iid", hidden=(200, 200), task=TorchTask, **options):
    """The clients share out the test set too, so the pooled accuracy is that on all of it."""
    train = dataset(path, "train", context, kind, **options)
    return task(network(hidden), "cross_entropy", train, dataset(path, "test", context, "iid"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", help="mnist.npz, as Keras lays it out")
    parser.add_argument("--splits", nargs="+", choices=PAPER, default=list(PAPER))
    parser.add_argument("--every", type=int, default=1, help="rounds between evaluations")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for kind in args.splits:
        job = {
            "name": kind,
            "rounds": PAPER[kind],
            "seed": args.seed,
            "clients": {"per_round": 10},
            "train": {"batch_size": 10, "optimizer": {"name": "sgd", "lr": RATES[kind]}},
            "evaluate": {
                "every": args.every,
                "metrics": ["accuracy"],
                "stop": {"metric": "accuracy", "target": 0.97},
            },
        }
        factory = partial(make_task, path=args.mnist, kind=kind, seed=args.seed)
        last = fl_sim.simulate(job, factory, clients=100).rounds[-1]
        print(
            f"{kind}: accuracy {last['metrics']['accuracy']:.4f} after {last['round']} rounds"
            f" at rate {RATES[kind]}; the paper needed {PAPER[kind]}"
        )


if __name__ == "__main__":
    main()
