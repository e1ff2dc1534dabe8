"""A simulated round against a plain one-thread FedAvg loop over the same clients.

python benchmarks/simulator.py mnist.npz [--cases 100x10 1000x100] [--rounds 10]
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch
from mnist_fedavg import dataset, network
from torch.nn.functional import cross_entropy

import fl_sim
from fl_client import Context, TorchTask

BATCH_SIZE, LR = 10, 0.1


def make_task(context, path):
    return TorchTask(network(), "cross_entropy", dataset(path, "train", context, "iid"))


def plain_rounds(path, count, cohorts):
    """The seconds of each round. One model serves all clients, and batches are slices."""
    contexts = (Context("", index=index, count=count) for index in range(count))
    data = [dataset(path, "train", context, "iid").tensors for context in contexts]
    model = network()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for cohort in cohorts:
        started = time.perf_counter()
        total = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for x, y in (data[client] for client in cohort):
            model.load_state_dict(weights)
            optimizer = torch.optim.SGD(model.parameters(), LR)
            for rows in torch.randperm(len(y)).split(BATCH_SIZE):
                optimizer.zero_grad()
                cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
            for name, tensor in model.state_dict().items():
                total[name].add_(tensor, alpha=len(y))
        examples = sum(len(data[client][1]) for client in cohort)
        weights = {name: tensor / examples for name, tensor in total.items()}
        yield time.perf_counter() - started


def one_turn(job, path, count):
    """A plain round, a simulated one, and the simulator's start-up, in seconds."""
    started = time.time()
    rounds = fl_sim.simulate(job, partial(make_task, path=path), count, progress=False).rounds
    simulated = statistics.median(np.diff([record["started_at"] for record in rounds]))
    cohorts = [[int(name.removeprefix("client-")) for name in r["clients"]] for r in rounds]
    plain = statistics.median(plain_rounds(path, count, cohorts[:-1]))
    return plain, simulated, rounds[0]["started_at"] - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", help="mnist.npz, as Keras lays it out")
    parser.add_argument("--cases", nargs="+", default=["100x10", "100x100", "1000x100"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=3, help="since a machine's speed drifts")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("clients  a round  rows each  plain s  simulated s  ratio  start s")
    for case in args.cases:
        count, per_round = map(int, case.split("x"))
        job = {
            "name": "speed",
            "rounds": args.rounds + 1,
            "clients": {"per_round": per_round},
            "train": {"batch_size": BATCH_SIZE, "optimizer": {"name": "sgd", "lr": LR}},
        }
        turns = [one_turn(job, args.mnist, count) for _ in range(args.turns)]
        plain, simulated, start = np.mean(turns, axis=0)
        print(
            f"{count:7} {per_round:8} {60_000 // count:10} {plain:8.3f} {simulated:12.3f}"
            f" {simulated / plain:6.2f} {start:8.1f}"
        )


if __name__ == "__main__":
    main()
