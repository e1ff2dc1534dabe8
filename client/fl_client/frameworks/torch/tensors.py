"""A module's tensors: their names and roles, and how they are written and moved."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_shared.backends.torch import TRANSFER_BYTES
from fl_shared.errors import TaskError
from fl_shared.layout import DTYPES, Arrays, Role, Tensor
from fl_shared.vector import Vector


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The live tensors under their `state_dict` keys. A tied one appears under each."""
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}


def trainable_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each trainable parameter once, under the first of its `state_dict` keys."""
    return {names[0]: tensor for tensor, names, role in _distinct(model) if role == "trainable"}


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def describe_tensors(model: nn.Module, export_frozen: bool) -> Iterator[Tensor]:
    for tensor, (name, *aliases), role in _distinct(model):
        dtype = str(tensor.dtype).removeprefix("torch.")
        if nn.parameter.is_lazy(tensor):
            raise TaskError(f"tensor {name!r} has no shape yet; call the model once in the factory")
        if dtype not in DTYPES or tensor.layout != torch.strided:
            raise TaskError(
                f"tensor {name!r} is sparse or of a dtype that cannot travel ({dtype});"
                " use a dense real tensor, or a buffer with persistent=False"
            )
        stored = export_frozen or role != "frozen"
        shape, others = tuple(tensor.shape), tuple(aliases)
        yield Tensor(name=name, dtype=dtype, shape=shape, role=role, aliases=others, stored=stored)


def from_host(array: np.ndarray) -> torch.Tensor:
    """A CPU tensor that may share the array's memory."""
    return Vector({"": torch.empty(0)}).adopt({"": array})[""]


@torch.no_grad()
def write_tensors(model: nn.Module, arrays: Arrays) -> None:
    tensors = named_tensors(model)
    for group in _transfers(arrays):
        targets = [tensors[name] for name in group]
        for target, source in zip(
            targets, Vector({"": targets[0]}).adopt(group).values(), strict=True
        ):
            target.copy_(source)
    # A layer's extra state is handed out as a copy, so only the layer can take it back.
    others = {name: tensors[name] for name in arrays if not isinstance(tensors[name], nn.Parameter)}
    live = {*map(id, model.parameters()), *map(id, model.buffers())} if others else ()
    if extra := {name: tensor for name, tensor in others.items() if id(tensor) not in live}:
        model.load_state_dict(extra, strict=False)


def borrow(model: nn.Module, lender: nn.Module, names: Iterable[str]) -> bool:
    """Point parameters on the CPU at the memory of their namesakes: all of them, or none."""
    ours, theirs = named_tensors(model), named_tensors(lender)
    pairs: list[tuple[Any, Any]] = [(ours[name], theirs.get(name)) for name in names]
    if not all(_are_alike(own, lent) for own, lent in pairs):
        return False
    pairs = [(own, lent) for own, lent in pairs if own.data_ptr() != lent.data_ptr()]
    if any(_is_viewed(own) for own, _ in pairs):
        return False
    for own, lent in pairs:
        own.data = lent.data
    return True


def _are_alike(*tensors: Any) -> bool:
    are_plain = all(type(tensor) is nn.Parameter and tensor.is_cpu for tensor in tensors)
    return are_plain and len({(t.dtype, t.shape, t.stride()) for t in tensors}) == 1


def _is_viewed(tensor: torch.Tensor) -> bool:
    """A view that the user holds would be left behind. The tensor and this lookup count as two."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def move_modules(
    modules: Iterable[nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> None:
    """Like `Module.to`, which may put new objects in place and so undo ties and optimizers."""
    whole = nn.ModuleList(modules)
    slots = [
        (holder, key, tensor)
        for layer in whole.modules()
        for holder in (layer._parameters, layer._buffers)
        for key, tensor in holder.items()
        if tensor is not None
    ]
    if device.type == "mps" and any(tensor.dtype == torch.float64 for *_, tensor in slots):
        raise TaskError("MPS has no float64; call model.float(), or set device to cpu")
    for module in whole:  # Each by its own `to`, from which a LightningModule learns its device.
        module.to(*filter(None, [device, dtype]))
    moved: dict[int, torch.Tensor] = {}
    for holder, key, tensor in slots:
        holder[key] = moved.setdefault(id(tensor), holder[key])
    for optimizer in optimizers:
        saved = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"] = [moved.get(id(old), old) for old in group["params"]]
        optimizer.load_state_dict(saved)  # This puts each state beside its parameter.


def _distinct(model: nn.Module) -> Iterator[tuple[torch.Tensor, list[str], Role]]:
    """Each tensor once, with all its names."""
    parameters = {id(parameter): parameter for parameter in model.parameters()}
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in named_tensors(model).items():
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    for key, (tensor, names) in found.items():
        role: Role = "trainable" if tensor.requires_grad else "frozen"
        yield tensor, names, role if key in parameters else "buffer"


def _transfers(arrays: Arrays) -> Iterator[dict[str, np.ndarray]]:
    """Groups that cross to a card at once, so that it never holds a second whole model."""
    group: dict[str, np.ndarray] = {}
    size = 0
    for name, array in arrays.items():
        if group and size + array.nbytes > TRANSFER_BYTES:
            yield group
            group, size = {}, 0
        group[name] = array
        size += array.nbytes
    if group:
        yield group
