"""A site's trial before round 1: a batch forward and back, and a step, on a model of its own.

Beside the first batch it tries those few rows that `survey.py` has found suspect. They fail it only
if they really break the training: a model may well expect a NaN, or a label of -1.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..common.data.items import ItemShard
from ..common.data.shard import Batch, Shard
from ..common.data.survey import Suspect
from ..common.device import seeded
from ..common.errors import BAD_ROW, FedloomError, Refused, Unfit
from ..common.strategies.fedavg import Correction, FedAvg
from ..common.tasks.forward import forward
from ..common.updates.layout import first_difference
from ..common.updates.weights import Weights, checksum, same_bits, weights_of
from .trainer import Trainer

MOST_STEPS = 32  # that an optimiser may take to warm up


def try_out(trainer: Trainer, shard: Shard, *scored: Shard | None) -> None:
    """Raises Unfit. The trainer's model is left as it was, but for what cannot be copied."""
    model, others = trainer.model, [each for each in scored if each]
    before = weights_of(model.module)
    with seeded(0, trainer.device):
        try:
            for data in shard, *others:
                for suspect in _suspects(data):
                    _try_row(trainer, data, suspect, trains=data is shard)
                    model.put(_fitting(before, model.module))
            with _blaming("its first batch"):
                _try_step(trainer, shard)
                ours, now = map(model.layout.signature, (before, weights_of(model.module)))
                if difference := first_difference(ours, now, "the new model"):
                    raise Refused(f"after a batch, {difference}: pass one through the model first")
            with _blaming("a single record"):
                model.attributes.restore(b"")
                trainer.rehearse(shard)
            for data in others if not trainer.task.evaluate else ():
                with _blaming("scoring", "Give evaluate, or set holdout to 0."):
                    first = next(data.batches(2, trainer.device))
                    trainer.task.score(model.module, _OneBatch(first), trainer.device)
        finally:
            model.put(_fitting(before, model.module))
            model.attributes.restore(b"")


def _fitting(weights: Weights, model: nn.Module) -> Weights:
    now = model.state_dict()
    return {n: t for n, t in weights.items() if n in now and now[n].numel() == t.numel()}


def _suspects(data: Shard) -> list[Suspect]:
    return [*data.source.survey.suspects(data.rows)] if isinstance(data, ItemShard) else []


def _try_row(trainer: Trainer, data: Shard, suspect: Suspect, *, trains: bool) -> None:
    assert isinstance(data, ItemShard)
    task, (site, row) = trainer.task, data.source.locate(suspect.row)
    if task.evaluate and not trains:
        return
    with _blaming("a batch", row=f"row {row:,} of {site.name}", why=suspect.why):
        batch, model = data.batch_with(suspect.row, trainer.device), trainer.model.for_training()
        if not task.training_step and batch.size > 1:
            with torch.no_grad():
                trainer.objective.check(forward(model, batch.content))
        if not (figures := task.step(model, batch, trainer.objective)) or suspect.why != "nan":
            return
        if trains:
            figures["loss"].backward()
        values = _gradients(trainer).values() if trains else [figures["loss"]]
        if not all(value.isfinite().all() for value in values):
            raise Refused("its data has a NaN or an infinity, which reaches the loss", BAD_ROW)


def _try_step(trainer: Trainer, shard: Shard) -> None:
    task, settings, local = trainer.task, trainer.experiment.training, trainer.model
    model, optimizer = local.for_training(), trainer.new_optimizer(settings.lr)
    batches = shard.batches(settings.batch_size, trainer.device, np.random.RandomState(0))
    for batch in batches:
        if figures := task.step(model, batch, trainer.objective):
            break
    else:
        raise Refused(
            "it has no batch to train on: training_step returns None, drop_last leaves none, or "
            "BatchNorm gets one sample at a time"
        )
    if not task.training_step:
        with torch.no_grad():
            trainer.objective.check(forward(model, batch.content))
    if not figures["loss"].requires_grad:
        raise Refused("its loss does not depend on any parameter that is trained")
    reached = _parameters_behind(figures["loss"])
    figures["loss"].backward()
    gradients = _gradients(trainer)
    _refuse_strangers(local.parameters, reached)

    held = {id(p) for group in optimizer.param_groups for p in group.get("params", ())}
    known = {*map(id, model.parameters()), *map(id, reached)}
    missed = [name for name in gradients if id(local.parameters[name]) not in held]
    if held - known and missed:
        raise Refused(
            f"its optimiser holds parameters of another model, and so never moves {missed[0]}: "
            "build it from the parameters that it is given"
        )
    if type(trainer.strategy).correction is not FedAvg.correction:
        trainer.corrector(Correction(torch.zeros(local.layout.parameter_count)))()

    def mark() -> str:  # A copy to compare with would be this client's peak of memory.
        return checksum(
            {name: local.parameters[name].detach().to_dense().cpu() for name in gradients}
        )

    start, pushed = mark(), any(gradient.any() for gradient in gradients.values())
    for _ in range(MOST_STEPS):
        optimizer.step()
        if not (held and pushed) or mark() != start:
            return
    raise Refused("its optimiser moves no parameter: check its learning rate")


def _gradients(trainer: Trainer) -> dict[str, Tensor]:
    named = trainer.model.parameters.items()
    return {n: p.grad.to_dense() for n, p in named if p.grad is not None}


def _parameters_behind(loss: Tensor) -> list[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _refuse_strangers(own: dict[str, nn.Parameter], reached: list[Tensor]) -> None:
    """fedloom trains a copy, and the user's code may still use the original by a global name."""
    ours = {id(parameter) for parameter in own.values()}
    strangers = [
        each for each in reached if id(each) not in ours and isinstance(each, nn.Parameter)
    ]
    unused = {name: p for name, p in own.items() if p.grad is None}
    for name, parameter in unused.items():
        if any(each.shape == parameter.shape for each in strangers) and (
            len(unused) == len(own) or any(same_bits(e.cpu(), parameter.cpu()) for e in strangers)
        ):
            raise Refused(
                f"its loss uses the {name} of another model than the one that is trained: use "
                "only the model that your functions are given, or give a function that builds it"
            )


@dataclass(frozen=True)
class _OneBatch(Shard):
    batch: Batch

    def __len__(self) -> int:
        return self.batch.size

    def batches(self, *_: object, **__: object) -> Iterator[Batch]:
        return iter([self.batch])


@contextmanager
def _blaming(what: str, advice: str = "", row: str = "", why: str = "") -> Iterator[None]:
    try:
        yield
    except FedloomError:
        raise
    except Refused as refusal:
        is_row = refusal.fault == BAD_ROW
        where = f" (see {row})" if row and is_row else ""
        raise Unfit(f"{refusal}{where}. {advice}".strip(), str(refusal), is_row) from refusal
    except Exception as error:
        cause, words = f"{what} raised {type(error).__name__}", " ".join(str(error).split())[:300]
        is_row = why == "label" and isinstance(error, IndexError)
        cause += ", as it does for a label that is out of range" * is_row
        where = f" (with {row})" if row else ""
        unfit = Unfit(f"{cause}: {words.rstrip('.')}{where}. {advice}".strip(), cause, is_row)
        unfit.add_note(traceback.format_exc().rstrip())
        raise unfit from error
