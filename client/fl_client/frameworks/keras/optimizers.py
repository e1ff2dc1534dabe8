"""A job's optimizer as a Keras optimizer, with its gradient transforms and its kept state.

Keras's own classes read the same parameters in other ways: `eps` goes under the root, the rate into
the momentum, and every weight decay is decoupled. A job has one meaning, which is torch's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fl_client.frameworks.keras.tensors import move
from fl_client.round import Round
from fl_shared.optimizers import Optimizer
from fl_shared.vector import Vector

Slots = Mapping[str, keras.Variable]


def _with_momentum(settings: Any, direction: tf.Tensor, slots: Slots) -> tf.Tensor:
    if not settings.momentum:
        return direction
    return slots["momentum"].assign(settings.momentum * slots["momentum"].value + direction)


def _average(slot: keras.Variable, new: tf.Tensor, keep: float) -> tf.Tensor:
    return slot.assign(keep * slot.value + (1 - keep) * new)


def _sgd(settings: Any, gradient: tf.Tensor, slots: Slots, step: tf.Tensor) -> tf.Tensor:
    direction = _with_momentum(settings, gradient, slots)
    return gradient + settings.momentum * direction if settings.nesterov else direction


def _adam(settings: Any, gradient: tf.Tensor, slots: Slots, step: tf.Tensor) -> tf.Tensor:
    mean = _average(slots["mean"], gradient, settings.betas[0])
    square = _average(slots["square"], tf.square(gradient), settings.betas[1])
    first, second = (tf.cast(1 - beta**step, gradient.dtype) for beta in settings.betas)
    # The bias corrections are folded into scalars, which spares two passes over the tensor.
    root = tf.sqrt(second)
    return mean * (root / first) / (tf.sqrt(square) + settings.eps * root)


def _rmsprop(settings: Any, gradient: tf.Tensor, slots: Slots, step: tf.Tensor) -> tf.Tensor:
    square = _average(slots["square"], tf.square(gradient), settings.alpha)
    return _with_momentum(settings, gradient / (tf.sqrt(square) + settings.eps), slots)


def _adagrad(settings: Any, gradient: tf.Tensor, slots: Slots, step: tf.Tensor) -> tf.Tensor:
    square = slots["square"].assign(slots["square"].value + tf.square(gradient))
    return gradient / (tf.sqrt(square) + settings.eps)


_RULES = {
    "sgd": (_sgd, ()),
    "adam": (_adam, ("mean", "square")),
    "adamw": (_adam, ("mean", "square")),
    "rmsprop": (_rmsprop, ("square",)),
    "adagrad": (_adagrad, ("square",)),
}


class JobOptimizer(keras.optimizers.Optimizer):
    """One object serves every round, so that no trace that holds it has to be made again."""

    def __init__(self, settings: Optimizer, weights: Mapping[str, keras.Variable]) -> None:
        super().__init__(learning_rate=0.0, name="job_optimizer")
        self.settings = settings
        self.transform: Callable[[Vector, Vector], Vector] | None = None
        self._rule, kinds = _RULES[settings.name]
        kinds += ("momentum",) if dict(settings).get("momentum") else ()
        self._names = list(weights)
        super().build(list(weights.values()))
        self._slots = [
            {kind: self.add_variable(tuple(weight.shape), dtype=wide(weight)) for kind in kinds}
            for weight in weights.values()
        ]

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """It is built from the start, for all of the model's trainable weights."""

    def named_state(self) -> dict[str, keras.Variable]:
        by_weight = zip(self._names, self._slots, strict=True)
        slots = {f"{name}/{kind}": own[kind] for name, own in by_weight for kind in own}
        return {"iterations": self.iterations, **slots}

    def update_step(self, gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        settings: Any = self.settings
        slots, dtype = self._slots[self._get_variable_index(variable)], wide(variable)
        rate = tf.cast(learning_rate, dtype)
        if isinstance(gradient, tf.IndexedSlices) and not (slots or settings.weight_decay):
            rows = tf.cast(rate * tf.cast(gradient.values, dtype), variable.dtype)
            variable.scatter_sub(tf.IndexedSlices(rows, gradient.indices))
            return
        gradient = tf.cast(tf.convert_to_tensor(gradient), dtype)
        decay = settings.weight_decay * tf.cast(variable, dtype) if settings.weight_decay else None
        if decay is not None and settings.name != "adamw":
            gradient, decay = gradient + decay, None
        direction = self._rule(settings, gradient, slots, tf.cast(self.iterations + 1, tf.float64))
        change = rate * (direction if decay is None else direction + decay)
        variable.assign_sub(tf.cast(change, variable.dtype))

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self.transform is None:
            super().apply(grads, trainable_variables)
            return
        weights = self._trainable_variables
        given = zip(trainable_variables or weights, grads, strict=True)
        found = {self._get_variable_index(weight): gradient for weight, gradient in given}
        values = [tf.convert_to_tensor(weight) for weight in weights]
        dense = [
            tf.zeros_like(value) if found.get(index) is None else tf.convert_to_tensor(found[index])
            for index, value in enumerate(values)
        ]
        # Transforms hold Python state, so even inside a graph they run eagerly at every step.
        changed = tf.py_function(self._transform, dense + values, [one.dtype for one in dense])
        super().apply(list(map(tf.ensure_shape, changed, [one.shape for one in values])), weights)

    def _transform(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        count = len(self._names)
        with tf.device(self._trainable_variables[0].value.device):
            gradients, weights = (
                Vector(dict(zip(self._names, map(tf.identity, half), strict=True)))
                for half in (tensors[:count], tensors[count:])
            )
            changed = self.transform(gradients, weights) if self.transform else gradients
            return list(changed.select(self._names).cast_like(gradients).values())

    def get_config(self) -> dict[str, Any]:
        return self.settings.config()


class Optimization:
    """A model's optimizer, made ready for each round."""

    def __init__(self, round: Round, weights: Mapping[str, keras.Variable], scaled: bool) -> None:
        self.key = self.key_of(round, weights)
        self.job = self.optimizer = JobOptimizer(round.recipe.optimizer, weights)
        self.state = self.job.named_state()
        if scaled:
            self.optimizer = scaler = keras.optimizers.LossScaleOptimizer(self.job)
            scaler.build(list(weights.values()))
            self.state |= {"loss_scale": scaler.dynamic_scale, "good_steps": scaler.step_counter}

    @staticmethod
    def key_of(round: Round, weights: Mapping[str, keras.Variable]) -> object:
        """What a trace of the optimizer depends on."""
        recipe = round.recipe
        return recipe.optimizer, recipe.transform_gradients is None, list(weights)

    def to(self, device: str) -> None:
        """Follow the model's weights, which have moved."""
        move(self.optimizer.variables, device)
        # An optimizer knows its weights by their TensorFlow variables, and these are new.
        for optimizer in (self.job, self.optimizer):
            optimizer._trainable_variables_indices.clear()
            keras.optimizers.Optimizer.build(optimizer, optimizer._trainable_variables)

    def start(self, round: Round) -> None:
        self.job.learning_rate = round.lr
        self.job.transform = round.recipe.transform_gradients
        kept = round.recipe.optimizer_state
        for name, variable in self.state.items():
            fresh = self.optimizer.initial_scale if name == "loss_scale" else 0
            value = (
                np.array(kept[name])
                if name in kept
                else np.full(variable.shape, fresh, variable.dtype)
            )
            variable.assign(value)


def wide(variable: Any) -> str:
    """Half floats are too coarse for running averages and sums."""
    return "float64" if variable.dtype == "float64" else "float32"
