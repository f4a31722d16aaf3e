"""A client's half of record-level DP: training with DP-SGD (Abadi et al., 2016, "Deep Learning with
Differential Privacy"). Each step uses the gradient

    g = (sum_{i in batch} clip(g_i, C) + N(0, (z C)^2)) / (q n)

Each of the n records is in a step's batch independently, with the probability q. The divisor is
fixed, and an empty batch still gets its noise. Whatever is then done with g costs no more privacy.
If the run names a group column, a record is a group, and g_i is the mean gradient of its rows.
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
from ...common.data.holdout import refuse_position_under_record_dp
from ...common.data.shard import Shard
from ...common.data.user_data import UserDataShard
from ...common.device import seed_everything
from ...common.errors import BadReplyError, InputError
from ...common.privacy import noise
from ...common.privacy.accountant import DPSGDSteps
from ...common.privacy.mechanisms import RecordDP
from ...common.settings import MODEL_NAMES, NOISE_RANGE
from ...common.strategies.fedavg import LocalRound
from ...common.updates.checks import checked_penalty
from ...common.updates.round_inputs import ClientRoundInputs
from ...common.updates.weights import same_bits
from ..trainer import CorrectionHook, MetricsAndSteps, Trainer
from .gradient_clipping import GhostClipping, GroupClipping, PerSampleClipping
from .ledger import Ledger

PREFLIGHT_RECORDS = 32  # The preflight check needs one of this many records to have a gradient.

# The keyword by which each of PyTorch's losses takes a weight for each class.
CLASS_WEIGHT_ARGUMENTS: dict[object, str] = {
    functional.cross_entropy: "weight",
    functional.nll_loss: "weight",
    functional.binary_cross_entropy_with_logits: "pos_weight",
}


class DPSGDTrainer(Trainer):
    """Trains with DP-SGD, which clips each record's gradient and adds noise in every step."""

    ledger: Ledger | None = None  # Only a real client has one.

    def train_global_model(
        self, local: LocalRound, data: Shard, turn: ClientRoundInputs
    ) -> MetricsAndSteps:
        """Record the round's privacy cost on disk, and then train the shared model with DP-SGD."""
        if self.model.layout.personal and self.strategy.overrides("personal"):
            raise InputError(
                "A personal model is trained without noise, and its personal tensors would then "
                "shape the update. Under record dp, leave out personal."
            )
        refuse_position_under_record_dp(self.experiment)
        noise_multiplier = turn.request.noise_multiplier
        is_in_range = NOISE_RANGE[0] <= noise_multiplier <= NOISE_RANGE[1]
        if not is_in_range or turn.request.records != data.num_records:
            raise BadReplyError("the request has no noise multiplier for its number of records")
        # Spend before the first step, since even a failure reveals something about the records.
        if self.ledger:
            noise_multiplier = self.ledger.at_least_floor(noise_multiplier)
            steps = DPSGDSteps.for_round(data.num_records, local.settings)
            self.ledger.spend_steps(steps, noise_multiplier)
        experiment = self.experiment
        source = noise.random_source(
            experiment.privacy, experiment.schedule.seed, "records", local.round, turn.key
        )
        return self._run_dp_sgd(local, data, self.strategy.correction, noise_multiplier, source)

    def train_locally(
        self, local: LocalRound, data: Shard, key: int, hook: CorrectionHook
    ) -> MetricsAndSteps:
        """Train a personal model with clipping but no noise, since it never leaves the client.

        It is still clipped, because the learning rate is chosen for clipped gradients.
        """
        rng = seeds.generator(self.experiment.schedule.seed, "batches", local.round, key)
        return self._run_dp_sgd(local, data, hook, noise_multiplier=0, source=rng.bytes)

    def check_data(self, data: Shard) -> None:
        """Raise an error if the user's model, loss or sampler would break DP-SGD's guarantee."""
        RecordDP(self.experiment.privacy).check_model(self.model.module)
        if isinstance(data, UserDataShard) and data.has_custom_sampler:
            raise InputError(
                "Record dp draws every record with the same chance, and this DataLoader has a "
                "sampler of its own, as for class frequencies. Give its data set instead."
            )
        clipping = PerSampleClipping(self, data)
        rng = np.random.RandomState(0)
        single_rows = np.arange(min(len(data), PREFLIGHT_RECORDS))[:, None]
        with self._refuse_side_effects({}), _RefuseClassWeights():
            has_gradient = any(clipping.clipped_sum(row, rng).any() for row in single_rows)
        if not has_gradient:
            raise BadReplyError(
                "under record dp its loss sees one record at a time, and then has no finite "
                "gradient: use a loss that needs no other record"
            )

    def _run_dp_sgd(
        self,
        local: LocalRound,
        data: Shard,
        hook: CorrectionHook,
        noise_multiplier: float,
        source: noise.RandomBytes,
    ) -> MetricsAndSteps:
        """Run one round of DP-SGD. The batches and the noise are both drawn from `source`."""
        num_records = data.num_records
        sampling_rate, num_steps = DPSGDSteps.for_round(num_records, local.settings)
        local = replace(local, steps=num_steps)
        seed_everything(self.device, int.from_bytes(source(7)))
        augmentation_rng = np.random.RandomState(np.frombuffer(source(16), "<u4"))
        correct_gradients = self.gradient_corrector(hook(local))
        optimizer = self.new_optimizer(local.settings.lr)

        step = 0
        clipping = self._clipping_class(data)(
            self,
            data,
            penalty=lambda net, record: checked_penalty(self.strategy.penalty(net, record, local)),
            on_microbatch=lambda: local.progress(step / num_steps),
        )
        with clipping.hooks():
            for step in range(num_steps):
                rows = np.flatnonzero(noise.uniform(num_records, source).numpy() < sampling_rate)
                with self._refuse_side_effects(local.store):
                    total = clipping.clipped_sum(rows, augmentation_rng).cpu().double()
                if noise_multiplier:
                    std = noise_multiplier * clipping.max_norm
                    total += noise.gaussian(len(total), std, source)
                self._set_gradients(total / (sampling_rate * num_records))
                if local.settings.grad_clip:
                    torch.nn.utils.clip_grad_norm_(clipping.parameters, local.settings.grad_clip)
                correct_gradients()
                optimizer.step()
                local.progress((step + 1) / num_steps)
        return {}, num_steps

    def _clipping_class(self, data: Shard) -> type[PerSampleClipping]:
        """Choose the class that clips each record's gradient in DP-SGD.

        If the rows form groups, such as patients, each group is clipped as a whole. Otherwise,
        Opacus's fast ghost clipping is used where it is safe, and else one record is clipped at a
        time.
        """
        if data.groups is not None:
            return GroupClipping
        return GhostClipping if self._can_use_ghost_clipping else PerSampleClipping

    def _set_gradients(self, vector: torch.Tensor) -> None:
        parameters = self.model.parameters.values()
        gradients = torch.split(vector, [parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))

    @property
    def _can_use_ghost_clipping(self) -> bool:
        """Whether Opacus's fast ghost clipping is safe for this model and loss in DP-SGD.

        It is if the model and every term of the loss are known to treat each record independently.
        """
        experiment = self.experiment
        task = self.task
        has_built_in_loss = experiment.is_table or not (task.loss or task.training_step)
        is_built_in = experiment.model.model in MODEL_NAMES and has_built_in_loss
        trains_only_head = bool(task.tuning and task.tuning.tune == "head")
        return (is_built_in or trains_only_head) and not self.strategy.overrides("penalty")

    @contextmanager
    def _refuse_side_effects(self, store: dict[str, object]) -> Iterator[None]:
        """Raise InputError if the user's code changes the model or `store` during DP-SGD.

        `store` holds the values that the user's code keeps between rounds. A change inside this
        `with` block would carry one record into another's gradient, or into the weights, without
        clipping or noise.
        """
        is_plain_fine_tuning = self.task.tuning and not self.strategy.overrides("penalty")
        if self._can_use_ghost_clipping or is_plain_fine_tuning:
            yield
            return
        model = self.model
        before = model.weights() | model.personal()
        frozen_before = model.frozen
        yield
        after = model.weights() | model.personal()
        changed = [name for name, now in after.items() if not same_bits(before[name], now)]
        if model.frozen != frozen_before:
            changed.append("a frozen tensor")
        if store:
            changed.append("local.store")
        changed += model.attributes.changed_names()
        if changed:
            raise InputError(
                f"Record dp cannot cover {changed[0]}: it changes as a record passes through the "
                "model, without clipping or noise. Keep it constant, or learn it by its gradient."
            )


class _RefuseClassWeights(TorchFunctionMode):
    """Raises an error if any code inside its block calls a PyTorch loss with class weights."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get(CLASS_WEIGHT_ARGUMENTS.get(function)) is not None:
            raise InputError(
                "The loss has a weight for each class. Such weights usually come from a site's "
                "class frequencies, which record dp does not cover. Leave them out."
            )
        return function(*args, **kwargs)
