"""The losses that a JAX task can name. Each gives one value for each example or element."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fl_client.frameworks.losses import COMMON_LOSSES, Loss
from fl_shared.errors import TaskError
from fl_shared.metrics import Outputs
from fl_shared.settings import Catalogue

LOSSES = Catalogue[Loss]("loss", *COMMON_LOSSES)


def _cross_entropy(logits: jax.Array, targets: jax.Array, label_smoothing: float) -> jax.Array:
    logs = jax.nn.log_softmax(logits)
    loss = _nll(logs, targets)
    return loss + label_smoothing * (-logs.mean(-1) - loss) if label_smoothing else loss


def _nll(logs: jax.Array, targets: jax.Array) -> jax.Array:
    if targets.shape == logs.shape:
        return -(logs * targets).sum(-1)
    classes = targets.astype(int).reshape(*logs.shape[:-1], 1)
    # A label that names no class gives NaN, and no silent zero.
    classes = jnp.where(classes < 0, logs.shape[-1], classes)
    return -jnp.take_along_axis(logs, classes, -1, mode="fill")[..., 0]


def _bce(chances: jax.Array, targets: jax.Array) -> jax.Array:
    tiny = jnp.finfo(chances.dtype).eps
    chances = jnp.clip(chances, tiny, 1 - tiny)
    return -(targets * jnp.log(chances) + (1 - targets) * jnp.log1p(-chances))


_BY_CLASS: dict[str, Callable[..., jax.Array]] = {"cross_entropy": _cross_entropy, "nll": _nll}
_BY_ELEMENT: dict[str, Callable[..., jax.Array]] = {
    "bce": _bce,
    "bce_with_logits": optax.sigmoid_binary_cross_entropy,
    "mse": optax.squared_error,
    "mae": lambda outputs, targets: jnp.abs(outputs - targets),
    "huber": optax.huber_loss,
}
_OPTAX = {
    optax.softmax_cross_entropy: "cross_entropy",
    optax.softmax_cross_entropy_with_integer_labels: "cross_entropy",
    optax.sigmoid_binary_cross_entropy: "bce_with_logits",
}


def make_loss(loss: Any) -> tuple[Any, Outputs | None, bool]:
    """The function, what it takes the outputs to be, and whether each is a sigmoid of its own."""
    named = next((name for function, name in _OPTAX.items() if function is loss), loss)
    if isinstance(named, str | Mapping):
        option = LOSSES.build(named)
        return partial(_apply, option), option.outputs, option.name.startswith("bce")
    if loss is not None and not callable(loss):
        raise TaskError("loss must be a name or a function of (outputs, targets); give one")
    return loss, None, False


def mean_loss(values: jax.Array, weights: jax.Array | None) -> jax.Array:
    if weights is None:
        return jnp.mean(values)
    if not jnp.ndim(values):
        raise TaskError("sample weights need a loss for each example; do not take its mean")
    return jnp.mean(values.reshape(*weights.shape, -1).mean(-1) * weights)


def _apply(loss: Loss, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if loss.name in _BY_CLASS:
        return _BY_CLASS[loss.name](outputs, targets, **dict(loss))
    # [n] against [n, 1] would broadcast to [n, n].
    targets = targets.reshape(outputs.shape).astype(outputs.dtype)
    return _BY_ELEMENT[loss.name](outputs, targets, **dict(loss))
