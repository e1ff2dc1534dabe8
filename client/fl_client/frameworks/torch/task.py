"""A task for any torch module."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from fl_client.devices import resolve_device
from fl_client.frameworks.builtin import BuiltInTask, check_outputs
from fl_client.frameworks.torch import devices, losses, tensors
from fl_client.frameworks.torch.batches import count_rows, deliver
from fl_client.frameworks.torch.data import Source, seed_loader
from fl_client.frameworks.torch.optimizers import build_optimizer, state_of
from fl_client.frameworks.torch.private import PrivateLoop
from fl_client.frameworks.torch.probe import probe_task
from fl_client.gradcheck import Probe
from fl_client.round import Recipe, Round
from fl_client.task import Figures, Task
from fl_shared.errors import TaskError
from fl_shared.layout import Arrays, Tensor
from fl_shared.metrics import Outputs, Scorer
from fl_shared.vector import Vector

MIXED_PRECISION_DEVICES = {"cuda"}
"""Sites on other devices take the same job in full precision."""

_PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class TorchTask(BuiltInTask):
    """Trains a module on a Dataset or a DataLoader. Override only as much as you need.

    `export_frozen=False` keeps frozen tensors, such as the base of a LoRA adapter, off the server.
    """

    framework = "torch"
    # A subclass may set its attributes itself, and never call this __init__.
    loss: losses.Criterion | None = None
    export_frozen = True
    _optimizer: torch.optim.Optimizer | None = None

    def __init__(
        self,
        model: nn.Module,
        loss: losses.Criterion | str | Mapping[str, Any] | None = None,
        train_data: Any = None,
        val_data: Any = None,
        outputs: Outputs | None = None,
        *,
        export_frozen: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TaskError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
        self.model = model
        self.loss = losses.make_loss(loss)
        self.train_data, self.val_data = train_data, val_data
        self.export_frozen = export_frozen
        if outputs is not None:
            self.outputs = check_outputs(outputs)

    @cached_property
    def outputs(self) -> Outputs | None:  # type: ignore[override]
        """What the loss takes the model's outputs to be, unless the task was told."""
        return losses.outputs_of(self.loss)

    def forward(self, batch: Any) -> tuple[Any, Any]:
        """The outputs and targets of a batch that is on the device."""
        if not _is_pair(batch):
            raise TaskError("a batch is not a pair (x, y); override forward or compute_loss")
        return self.model(batch[0]), batch[1]

    def compute_loss(self, batch: Any) -> torch.Tensor:
        """The loss of a batch that is on the device."""
        return losses.apply_loss(self.loss, *self.forward(batch))

    def make_optimizer(self, round: Round) -> torch.optim.Optimizer:
        """The job's optimizer, with its gradient transforms and any state that it keeps."""
        parameters = tensors.trainable_of(self.model)
        if not parameters:
            raise TaskError("the model has no trainable parameter; set requires_grad on some")
        self._optimizer = build_optimizer(parameters, round)
        self._optimizer.zero_grad()
        return self._optimizer

    def train(self, round: Round) -> int:
        source = self.training_data()
        with devices.scope(self.device):
            optimizer = self.make_optimizer(round)
            if round.recipe.private:
                PrivateLoop(self, source).train(optimizer, round.recipe.private)
            else:
                # BatchNorm raises on a batch of one row.
                lone_row = not tensors.has_batch_norm(self.model)
                batches = source.shuffled(round, torch.device(self.device), lone_row)
                self._take_steps(batches, optimizer, round.recipe)
            optimizer.zero_grad()
            return source.size

    def to(self, device: str) -> Self:
        """Move the model, and every other module and optimizer that the task holds."""
        device = resolve_device(device, self.framework)
        modules, optimizers = self._held(nn.Module), self._held(torch.optim.Optimizer)
        with devices.scope(device):
            tensors.move_modules(modules, optimizers, torch.device(device))
        self.device = device
        return self

    # What follows is for fedlane, and is not public.

    def list_tensors(self) -> list[Tensor]:
        return list(tensors.describe_tensors(self.model, self.export_frozen))

    def read_tensors(self, names: Iterable[str]) -> Vector:
        held = tensors.named_tensors(self.model)
        return Vector({name: held[name] for name in names})

    def write_tensors(self, arrays: Arrays) -> None:
        with devices.scope(self.device):
            tensors.write_tensors(self.model, arrays)

    def borrow_tensors(self, lender: Task, names: Iterable[str]) -> bool:
        self._optimizer = None  # whose state is as large as they are
        return isinstance(lender, TorchTask) and tensors.borrow(self.model, lender.model, names)

    def read_optimizer(self) -> dict[str, np.ndarray]:
        return Vector(self._optimizer_state()).to_numpy()

    def locate_tensors(self) -> dict[str, str]:
        # Torch counts an optimizer's steps on the host, on purpose.
        state = {k: v for k, v in self._optimizer_state().items() if not k.endswith("/step")}
        held = tensors.named_tensors(self.model) | dict(self.model.named_buffers()) | state
        return {name: Vector({name: tensor}).device for name, tensor in held.items()}

    def seed_generators(self, seed: int) -> None:
        """Also forget what else an earlier round left, since a loop of one's own may follow."""
        super().seed_generators(seed)
        devices.seed(seed)
        devices.make_current(self.device)
        for loader in self._held(DataLoader):
            seed_loader(loader, seed)
        self.model.train()
        self.model.zero_grad()
        self._optimizer = None

    def check_recipe(self, recipe: Recipe) -> None:
        with devices.scope(self.device):  # A loader that pins memory opens the current card.
            super().check_recipe(recipe)

    def count_private_examples(self) -> int:
        if self.overrides("train"):
            return super().count_private_examples()  # Which refuses.
        self._check_private_model(None)
        return self.training_data().size

    def probe_gradients(self) -> Probe:
        with devices.scope(self.device):
            return probe_task(self, self.training_data().peek(4))

    def peak_memory(self) -> int | None:
        return devices.peak_memory(self.device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return devices.is_out_of_memory(error)

    def _take_steps(
        self, batches: Iterable[Any], optimizer: torch.optim.Optimizer, recipe: Recipe
    ) -> None:
        self.model.train()
        kind = torch.device(self.device).type
        if recipe.mixed_precision and kind in MIXED_PRECISION_DEVICES:
            self._take_mixed_steps(batches, optimizer, kind, _PRECISIONS[recipe.mixed_precision])
            return
        for batch in batches:
            optimizer.zero_grad()
            _scalar(self.compute_loss(batch)).backward()
            optimizer.step()

    def _take_mixed_steps(
        self, batches: Iterable[Any], optimizer: torch.optim.Optimizer, kind: str, dtype: Any
    ) -> None:
        # It starts afresh each round, so from a scale that seldom costs a skipped step.
        scaler = torch.amp.GradScaler(kind, 2.0**10, enabled=dtype is torch.float16)
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(kind, dtype):
                loss = _scalar(self.compute_loss(batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    def _evaluate(self, batches: Iterable[Any], recipe: Recipe) -> Figures:
        self.model.eval()
        with devices.scope(self.device), torch.no_grad():
            return super()._evaluate(deliver(batches, torch.device(self.device)), recipe)

    def _score(self, batch: Any, scorer: Scorer) -> None:
        outputs = targets = None
        if self.overrides("compute_loss"):
            if not (_is_pair(batch) or self.overrides("forward")):
                scorer.metrics = {}
            if scorer.metrics:
                outputs, targets = self.forward(batch)
            sums = losses.sums_of(self.loss, self.compute_loss(batch), None, count_rows(batch))
        else:
            outputs, targets = self.forward(batch)
            value = losses.apply_loss(self.loss, outputs, targets)
            sums = losses.sums_of(self.loss, value, targets, count_rows(batch))
        scorer.add(outputs, targets, *sums, **losses.label_format(self.loss, outputs, targets))

    def _open(self, data: Any, name: str) -> Source:
        return Source(name, data)

    def _has_loss(self) -> bool:
        return self.loss is not None

    def _check_private_model(self, example: Any) -> None:
        with devices.scope(self.device):
            PrivateLoop(self, self.training_data()).check()

    def _optimizer_state(self) -> dict[str, torch.Tensor]:
        if self._optimizer is None:
            return {}
        return state_of(self._optimizer, tensors.trainable_of(self.model))

    def _held(self, kind: type) -> list[Any]:
        return [value for value in vars(self).values() if isinstance(value, kind)]


def _scalar(loss: torch.Tensor) -> torch.Tensor:
    return loss.mean() if loss.ndim else loss


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2
