"""What each compression saves in bytes and costs in accuracy, on MNIST.

python benchmarks/compression_accuracy.py mnist.npz [--only plain int8]
"""

import argparse
from functools import partial

from mnist_fedavg import make_task

import fl_sim

CLIENTS = 10
CASES = {
    "plain": {},
    "bfloat16": {"compression": "bfloat16"},
    "int8": {"compression": "int8"},
    "top_k": {"compression": "top_k"},
    "int8_both_ways": {"compression": "int8", "download_compression": "int8"},
    "top_k_both_ways": {"compression": "top_k", "download_compression": "top_k"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist", help="mnist.npz, as Keras lays it out")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    print(f"{'compression':16} {'MB up':>8} {'MB down':>8} {'accuracy':>9}")
    for name in args.only:
        job = {
            "name": name,
            "rounds": args.rounds,
            "train": {"steps": 30, "optimizer": {"name": "sgd", "lr": 0.2}},
            "aggregate": CASES[name],
            "evaluate": {"every": args.rounds, "metrics": ["accuracy"]},
        }
        factory = partial(make_task, path=args.mnist)
        rounds = fl_sim.simulate(job, factory, CLIENTS, workers=args.workers, progress=False).rounds
        up, down = (sum(r[key] for r in rounds) / 1e6 for key in ("bytes_up", "bytes_down"))
        print(f"{name:16} {up:8.1f} {down:8.1f} {rounds[-1]['metrics']['accuracy']:9.2%}")


if __name__ == "__main__":
    main()
