"""Three unequal sites with unlike data, in torch and in Keras."""

import numpy as np

import fl_client

SIZES = {"a": 7, "b": 30, "c": 90}


def rows_of(name):
    rng = np.random.default_rng(SIZES[name])
    x = rng.normal(rng.normal(size=5), 1, (SIZES[name], 5)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def pooled_rows():
    return tuple(map(np.concatenate, zip(*map(rows_of, SIZES), strict=True)))


def torch_model():
    from torch import nn

    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def torch_site(context):
    import torch

    data = torch.utils.data.TensorDataset(*map(torch.tensor, rows_of(context.name)))
    return fl_client.TorchTask(torch_model(), torch.nn.CrossEntropyLoss(), data, data)


def keras_model():
    import keras

    layers = [keras.layers.Dense(8, activation="tanh"), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((5,)), *layers])


def keras_loss():
    import keras

    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def keras_site(context):
    task = fl_client.KerasTask
    for _ in range(list(SIZES).index(context.name)):
        keras_model()  # which moves the names of the layers that follow
    data = rows_of(context.name)
    return task(keras_model(), keras_loss(), data, data)
