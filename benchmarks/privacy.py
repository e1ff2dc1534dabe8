"""What DP-SGD costs in accuracy on MNIST: python -m benchmarks.privacy mnist.npz.

Four sites of 15,000 rows each keep their own budget. Images are halved to 14 x 14 and scaled by
constants, so nothing but the noised gradients depends on the data.
"""

import argparse
import time

import numpy as np
import torch
from torch import nn

import fl_sim
from fl_client import TorchTask

SITES = 4
JOB = {
    "name": "mnist",
    "rounds": 15,
    "clients": {"min": SITES},
    "train": {"epochs": 1, "batch_size": 500, "optimizer": {"name": "sgd", "lr": 1.0}},
}


def load(path, part):
    with np.load(path) as data:
        images, labels = data[f"x_{part}"], data[f"y_{part}"]
    halved = images.reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32).reshape(-1, 196)
    return torch.from_numpy(halved / 80 - 0.4), torch.from_numpy(labels.astype(np.int64))


def make_model():
    return nn.Sequential(nn.Linear(196, 48), nn.Tanh(), nn.Linear(48, 10))


def accuracy_at(epsilon, train, test, seed):
    def make_task(context):
        own = torch.utils.data.TensorDataset(*(part[context.index :: SITES] for part in train))
        return TorchTask(make_model(), loss="cross_entropy", train_data=own)

    config = {"privacy": {"epsilon": epsilon, "delta": 1e-5}} if epsilon else None
    job = JOB | {"seed": seed}
    result = fl_sim.simulate(job, make_task, config=config, workers=1, progress=False)
    model = make_model()
    model.load_state_dict({name: torch.tensor(array) for name, array in result.weights.items()})
    images, labels = test
    return (model(images).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="an .npz with x_train, y_train, x_test and y_test")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    train, test = load(options.mnist, "train"), load(options.mnist, "test")
    for epsilon in (None, 8.0, 3.0, 1.0):
        started = time.process_time()
        accuracy = accuracy_at(epsilon, train, test, options.seed)
        seconds = time.process_time() - started
        print(f"epsilon {epsilon}: accuracy {accuracy:.4f}, {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
