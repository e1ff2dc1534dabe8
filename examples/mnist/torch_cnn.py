"""A small convolutional network for MNIST, in torch."""

import torch
from shards import load_shard
from torch import nn
from torch.utils.data import TensorDataset

from fl_client import Context, TorchTask


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def make_task(context: Context, data: str, shard: int) -> TorchTask:
    train_data, val_data = (
        TensorDataset(torch.from_numpy(x[:, None]), torch.from_numpy(y))
        for x, y in load_shard(context.root / data, shard)
    )
    return TorchTask(build_model(), nn.CrossEntropyLoss(), train_data, val_data)
