"""A small convolutional network for MNIST, in Keras."""

import keras
from keras import layers
from shards import load_shard

from fl_client import Context, KerasTask


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 5, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10),
        ]
    )


def make_task(context: Context, data: str, shard: int) -> KerasTask:
    train_data, val_data = ((x[..., None], y) for x, y in load_shard(context.root / data, shard))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return KerasTask(build_model(), loss, train_data, val_data)
