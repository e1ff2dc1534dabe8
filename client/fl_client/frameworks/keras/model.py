"""A Keras model as named tensors on a device."""

from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

from fl_client.frameworks.keras import preprocessing
from fl_client.frameworks.keras.devices import on
from fl_client.frameworks.keras.graphs import Graphs
from fl_client.frameworks.keras.tensors import move, name_layers, name_weights
from fl_shared.errors import ConfigError, TaskError
from fl_shared.layout import Arrays, Spec, Tensor
from fl_shared.vector import Vector


class PlacedModel:
    def __init__(self, model: keras.Model) -> None:
        if keras.backend.backend() != "tensorflow":
            raise ConfigError("KerasTask needs Keras on TensorFlow; set KERAS_BACKEND=tensorflow")
        if not isinstance(model, keras.Model):
            raise TaskError(
                f"KerasTask takes a Keras 3 model, not {type(model).__name__}; give one"
            )
        if not (model.built and model.weights):
            raise TaskError(
                "the Keras model has no weights yet; start it with keras.Input, or call it once"
            )
        self.model = model
        self.device = ""
        self.graphs = Graphs(model)
        self.layers = name_layers(model)
        self.weights = name_weights(model)
        self._fingerprints = preprocessing.fingerprints(self.layers)

    @property
    def trainable(self) -> dict[str, keras.Variable]:
        return {name: one.variable for name, one in self.weights.items() if one.role == "trainable"}

    def uses_policy(self, name: str) -> bool:
        return any(layer.dtype_policy.name == name for layer in self.layers.values())

    def to(self, device: str) -> None:
        variables = [*self.model.weights, *self.model.metrics_variables, *self.graphs.seed_states]
        move(variables, device)
        self.device = device
        self._refresh()

    def list_tensors(self) -> list[Tensor]:
        weights = [
            Tensor(name=name, dtype=w.variable.dtype, shape=tuple(w.variable.shape), role=w.role)
            for name, w in self.weights.items()
        ]
        specs = [Spec.of(name, array) for name, array in self._fingerprints.items()]
        return weights + [Tensor(**dict(spec), role="frozen", stored=False) for spec in specs]

    def read(self, names: Iterable[str]) -> Vector:
        return Vector({name: self._tensor(name) for name in names})

    def write(self, arrays: Arrays) -> None:
        adapted = False
        with on(self.device):
            for name, array in arrays.items():
                weight = self.weights[name]
                if isinstance(weight.layer, keras.layers.Normalization):
                    adapted |= not np.array_equal(weight.variable.numpy(), array)
                weight.variable.value.assign(tf.constant(array))
        if adapted:
            self._refresh()

    def _tensor(self, name: str) -> tf.Tensor:
        with on(self.device):
            if name in self._fingerprints:
                return tf.identity(self._fingerprints[name])
            return tf.identity(self.weights[name].variable.value)

    def _refresh(self) -> None:
        # Normalization computes with a copy of its weights, and a trace holds that copy.
        with on(self.device):
            for layer in self.layers.values():
                if isinstance(layer, keras.layers.Normalization):
                    layer.finalize_state()
        self.graphs.forget()
