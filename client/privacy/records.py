"""Record dp: DP-SGD (Abadi et al., 2016, "Deep Learning with Differential Privacy") at one site.

    g = (sum_{i in batch} clip(g_i, C) + N(0, (z C)^2)) / (q n)

Each of the n records is in a step's batch with probability q, on its own. The divisor is fixed, and
an empty batch still gets its noise. Whatever is then done with g costs no more privacy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...common import seeds
from ...common.data import loaders
from ...common.data.items import ItemShard
from ...common.data.shard import Shard
from ...common.device import seed_everything
from ...common.errors import InputError, Refused
from ...common.privacy import noise
from ...common.privacy.mechanisms import RECORD
from ...common.privacy.records import Steps, refuse_coupling
from ...common.settings import MODEL_NAMES, NOISE_RANGE
from ...common.strategies.fedavg import LocalRound
from ...common.updates.checks import checked_penalty
from ...common.updates.turn import Turn
from ...common.updates.weights import same_bits
from ..trainer import Corrects, Descent, Trainer
from .gradients import OneByOne, Together
from .ledger import Ledger

TRIED = 32  # records, of which a trial needs one to have a gradient

CLASS_WEIGHTS: dict[object, str] = {
    functional.cross_entropy: "weight",
    functional.nll_loss: "weight",
    functional.binary_cross_entropy_with_logits: "pos_weight",
}


class _NoClassWeights(TorchFunctionMode):
    """Watches PyTorch's losses, from wherever a user's code calls them."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (kwargs or {}).get(CLASS_WEIGHTS.get(function)) is not None:
            raise InputError(
                "The loss has a weight for each class. Such weights come from a site's class "
                "frequencies as a rule, which record dp does not cover. Leave them out."
            )
        return function(*args, **(kwargs or {}))


class RecordTrainer(Trainer):
    mechanism = RECORD
    ledger: Ledger | None = None  # a real site's

    def train_shared(self, local: LocalRound, data: Shard, turn: Turn) -> Descent:
        experiment, multiplier = self.experiment, turn.request.noise_multiplier
        if self.model.layout.personal and self.strategy.overrides("personal"):
            raise InputError(
                "A personal model is trained without noise, and its personal tensors would then "
                "shape the update. Under record dp, leave out personal."
            )
        if not NOISE_RANGE[0] <= multiplier <= NOISE_RANGE[1] or turn.request.records != len(data):
            raise Refused("the request has no noise multiplier for its number of records")
        if self.ledger:  # Before the first step, since even a failure tells of the records.
            multiplier = max(multiplier, self.ledger.terms.dp_floor or 0)
            self.ledger.spend_steps(Steps.of(len(data), local.settings), multiplier)
        place = "records", local.round, turn.key
        source = noise.entropy(experiment.privacy, experiment.schedule.seed, *place)
        return self._dp_sgd(local, data, self.strategy.correction, multiplier, source)

    def train_locally(self, local: LocalRound, data: Shard, key: int, hook: Corrects) -> Descent:
        """A model that never leaves needs no noise. Its rate still suits only clipped gradients."""
        rng = seeds.generator(self.experiment.schedule.seed, "batches", local.round, key)
        return self._dp_sgd(local, data, hook, 0, rng.bytes)

    def rehearse(self, data: Shard) -> None:
        refuse_coupling(self.model.module, bool(self.task.fit))
        loader = data.site.loader if isinstance(data, ItemShard) else None
        if loader is not None and not loaders.is_plain(loader):
            raise InputError(
                "Record dp draws every record with the same chance, and this DataLoader has a "
                "sampler of its own, as for class frequencies. Give its data set instead."
            )
        gradients, rng = OneByOne(self, data), np.random.RandomState(0)
        with self._unchanged({}), _NoClassWeights():
            rows = np.arange(min(len(data), TRIED))
            learns = any(gradients.total(row, rng).any() for row in rows[:, None])
        if not learns:
            raise Refused(
                "under record dp its loss sees one record at a time, and then has no finite "
                "gradient: use a loss that needs no other record"
            )

    def _dp_sgd(
        self,
        local: LocalRound,
        data: Shard,
        hook: Corrects,
        multiplier: float,
        source: noise.Entropy,
    ) -> Descent:
        steps = Steps.of(len(data), local.settings)
        local = replace(local, steps=steps.number)
        seed_everything(self.device, int.from_bytes(source(7)))
        rng = np.random.RandomState(np.frombuffer(source(16), "<u4"))  # for augmentation
        correct, optimizer = self.corrector(hook(local)), self.new_optimizer(local.settings.lr)
        done = 0
        gradients = (Together if self._keeps_records_apart else OneByOne)(
            self,
            data,
            lambda model, record: checked_penalty(self.strategy.penalty(model, record, local)),
            lambda: local.progress(done / steps.number),
        )
        with gradients.prepared():
            for done in range(steps.number):
                rows = np.flatnonzero(noise.uniform(len(data), source).numpy() < steps.rate)
                with self._unchanged(local.store):
                    total = gradients.total(rows, rng).cpu().double()
                if multiplier:
                    total += noise.gaussian(len(total), multiplier * gradients.clip, source)
                self._set_gradients(total / (steps.rate * len(data)))
                if clip := local.settings.grad_clip:
                    torch.nn.utils.clip_grad_norm_(gradients.parameters, clip)
                correct()
                optimizer.step()
                local.progress((done + 1) / steps.number)
        return {}, steps.number

    def _set_gradients(self, vector: torch.Tensor) -> None:
        parameters = self.model.parameters.values()
        parts = torch.split(vector, [parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    @property
    def _keeps_records_apart(self) -> bool:
        """Whether the model, the loss and every term beside it are known to."""
        experiment, task = self.experiment, self.task
        is_built_in = experiment.model.model in MODEL_NAMES and (
            experiment.is_table or not (task.loss or task.training_step)
        )
        is_head = bool(task.tuning and task.tuning.tune == "head")
        return (is_built_in or is_head) and not self.strategy.overrides("penalty")

    @contextmanager
    def _unchanged(self, store: dict[str, object]) -> Iterator[None]:
        """Whatever a pass leaves behind would carry one record into another's gradient, or into the
        weights, with no clip and no noise."""
        if self._keeps_records_apart or (
            self.task.tuning and not self.strategy.overrides("penalty")
        ):
            yield
            return
        model = self.model
        before, frozen = model.weights(), model.frozen
        yield
        moved = [name for name, now in model.weights().items() if not same_bits(before[name], now)]
        moved += ["a frozen tensor"] * (model.frozen != frozen) + ["local.store"] * bool(store)
        if changed := [*moved, *model.attributes.changed_names()]:
            raise InputError(
                f"Record dp cannot cover {changed[0]}: it changes as a record passes through the "
                "model, with no clip and no noise. Keep it constant, or learn it by its gradient."
            )
