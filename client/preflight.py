"""The preflight check: a test of the user's model, code and data on a client before round 1.

It runs one batch forward and backward and takes an optimizer step, on a separate copy of the model.
It also tries the few rows that the scan of the data has marked as suspect. Such a row fails the
check only if it really breaks training, since a model may well expect a NaN or a label of -1.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ..common.data.item_stats import SuspectRow
from ..common.data.shard import Shard
from ..common.data.user_data import UserDataShard
from ..common.device import seeded
from ..common.errors import BAD_ROW, BadReplyError, FedloomError, PreflightError
from ..common.leave_reasons import LeaveReason
from ..common.strategies.fedavg import Correction
from ..common.tasks.forward import forward
from ..common.tasks.task import Task
from ..common.updates.layout import first_difference
from ..common.updates.weights import Weights, checksum, same_bits, weights_of
from .trainer import Trainer

MAX_WARMUP_STEPS = 32  # An optimizer may take this many steps before it has to change a parameter.


def needs_preflight(task: Task) -> bool:
    """Return whether to test the user's code on one batch before training starts.

    A custom `fit` function is not tested, since it cannot be run on a single batch.
    """
    return task.is_custom and not task.fit


def run_preflight(trainer: Trainer, shard: Shard, *scored: Shard | None) -> None:
    """Check that the trainer can train on `shard` and score on the other shards.

    The trainer's model is restored afterward, except for attributes that cannot be copied.

    Raises:
        PreflightError: If a check fails. Its message says what the user should change.
    """
    model = trainer.model
    scored_shards = [data for data in scored if data]
    before = weights_of(model.module)
    with seeded(0, trainer.device):
        try:
            for data in shard, *scored_shards:
                for suspect in _suspect_rows(data):
                    _check_row(trainer, data, suspect, trains=data is shard)
                    model.load_tensors(_loadable(before, model.module))
            with _as_preflight_error("its first batch"):
                _check_training_step(trainer, shard)
                _check_same_tensors(trainer, before)
            with _as_preflight_error("a single record"):
                model.attributes.restore(b"")
                trainer.check_data(shard)
            if not trainer.task.evaluate:
                for data in scored_shards:
                    with _as_preflight_error("scoring", "Give evaluate, or set holdout to 0."):
                        _check_scoring(trainer, data)
        finally:
            model.load_tensors(_loadable(before, model.module))
            model.attributes.restore(b"")


def _loadable(weights: Weights, model: nn.Module) -> Weights:
    """Return the saved tensors that can still be loaded into the model.

    A tensor is left out if the model no longer has it, or has it in another size. For example, a
    buffer may have grown since the weights were saved.
    """
    current = model.state_dict()
    return {
        name: tensor
        for name, tensor in weights.items()
        if name in current and current[name].numel() == tensor.numel()
    }


def _suspect_rows(data: Shard) -> list[SuspectRow]:
    """Return the rows of a user's data set that have a NaN, or an unusual label or shape."""
    return [*data.source.stats.suspects(data.rows)] if isinstance(data, UserDataShard) else []


def _check_row(trainer: Trainer, data: Shard, suspect: SuspectRow, *, trains: bool) -> None:
    """Run a batch with a suspect row, such as one with a NaN. For training data, run backward."""
    assert isinstance(data, UserDataShard)
    task = trainer.task
    if task.evaluate and not trains:
        return
    site, row = data.source.locate(suspect.row)
    with _as_preflight_error("a batch", row=f"row {row:,} of {site.name}", reason=suspect.reason):
        batch = data.batch_containing(suspect.row, trainer.device)
        model = trainer.model.for_training()
        if not task.training_step and batch.size > 1:
            with torch.no_grad():
                trainer.objective.check(forward(model, batch.content))
        metrics = task.step(model, batch, trainer.objective)
        if not metrics or suspect.reason != "nan":
            return
        if trains:
            metrics["loss"].backward()
        values = _gradients(trainer).values() if trains else [metrics["loss"]]
        if not all(value.isfinite().all() for value in values):
            raise BadReplyError(
                "its data has a NaN or an infinity, which reaches the loss", BAD_ROW
            )


def _check_training_step(trainer: Trainer, shard: Shard) -> None:
    """Train on the first usable batch, and check that the step changes the right parameters."""
    task = trainer.task
    settings = trainer.experiment.training
    parameters = trainer.model.parameters
    model = trainer.model.for_training()
    optimizer = trainer.new_optimizer(settings.lr)
    for batch in shard.batches(settings.batch_size, trainer.device, np.random.RandomState(0)):
        if metrics := task.step(model, batch, trainer.objective):
            break
    else:
        raise BadReplyError(
            "it has no batch to train on: training_step returns None, drop_last leaves none, or "
            "BatchNorm gets one sample at a time"
        )
    if not task.training_step:
        with torch.no_grad():
            trainer.objective.check(forward(model, batch.content))
    loss = metrics["loss"]
    if not loss.requires_grad:
        raise BadReplyError("its loss does not depend on any parameter that is trained")
    leaves = _graph_leaves(loss)
    loss.backward()
    gradients = _gradients(trainer)
    _check_no_foreign_parameters(parameters, leaves)

    optimized = {id(p) for group in optimizer.param_groups for p in group.get("params", ())}
    known = {*map(id, model.parameters()), *map(id, leaves)}
    missed = [name for name in gradients if id(parameters[name]) not in optimized]
    if optimized - known and missed:
        raise BadReplyError(
            f"its optimizer holds parameters of another model, and so never moves {missed[0]}: "
            "build it from the parameters that it is given"
        )
    if trainer.strategy.overrides("correction"):
        zero = Correction(torch.zeros(trainer.model.layout.parameter_count))
        trainer.gradient_corrector(zero)()

    def current_checksum() -> str:  # A copy of the weights would be the client's peak in memory.
        return checksum({name: parameters[name].detach().to_dense().cpu() for name in gradients})

    first_checksum = current_checksum()
    has_gradient = any(gradient.any() for gradient in gradients.values())
    for _ in range(MAX_WARMUP_STEPS):
        optimizer.step()
        if not (optimized and has_gradient) or current_checksum() != first_checksum:
            return
    raise BadReplyError("its optimizer moves no parameter: check its learning rate")


def _check_same_tensors(trainer: Trainer, before: Weights) -> None:
    """Refuse a model whose tensors have other names, shapes or dtypes after a training step."""
    signature = trainer.model.layout.signature
    after = weights_of(trainer.model.module)
    if difference := first_difference(signature(before), signature(after), "the new model"):
        raise BadReplyError(f"after a batch, {difference}: pass one through the model first")


def _check_scoring(trainer: Trainer, data: Shard) -> None:
    """Score the model on the first batch of `data`."""
    batch = next(data.batches(2, trainer.device))
    one_batch = Shard(np.arange(batch.size), lambda *_: iter([batch]))
    trainer.task.score(trainer.model.module, one_batch, trainer.device)


def _gradients(trainer: Trainer) -> dict[str, Tensor]:
    """Return the gradient of each trainable parameter that has one, as a dense tensor."""
    parameters = trainer.model.parameters
    return {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None}


def _graph_leaves(loss: Tensor) -> list[Tensor]:
    """Return the leaf tensors of the loss's autograd graph, which backward gives gradients to."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _check_no_foreign_parameters(parameters: dict[str, nn.Parameter], leaves: list[Tensor]) -> None:
    """Refuse a loss that uses another model's parameter in place of the trained model's.

    fedloom trains a copy of the user's model, and the user's code may by mistake still refer to
    the original through a global variable.
    """
    trained = {id(parameter) for parameter in parameters.values()}
    foreign = [
        leaf for leaf in leaves if id(leaf) not in trained and isinstance(leaf, nn.Parameter)
    ]
    unused = {name: p for name, p in parameters.items() if p.grad is None}
    all_are_unused = len(unused) == len(parameters)
    for name, parameter in unused.items():
        lookalikes = [leaf for leaf in foreign if leaf.shape == parameter.shape]
        if any(all_are_unused or same_bits(leaf.cpu(), parameter.cpu()) for leaf in lookalikes):
            raise BadReplyError(
                f"its loss uses the {name} of another model than the one that is trained: use "
                "only the model that your functions are given, or give a function that builds it"
            )


@contextmanager
def _as_preflight_error(
    stage: str, advice: str = "", row: str = "", reason: str = ""
) -> Iterator[None]:
    """Turn an exception during the checks before training into a PreflightError that explains it.

    Args:
        stage: What was being tried, such as "its first batch".
        advice: A sentence that tells the user what to do.
        row: The suspect row that was being tried, if any.
        reason: Why that row is suspect.
    """
    try:
        yield
    except FedloomError:
        raise
    except BadReplyError as refusal:
        is_bad_row = refusal.fault == BAD_ROW
        where = f" (see {row})" if row and is_bad_row else ""
        leave_reason = LeaveReason.PREFLIGHT
        if is_bad_row:
            leave_reason = LeaveReason.NAN_IN_DATA if reason == "nan" else LeaveReason.BAD_ROW
        message = f"{refusal}{where}. {advice}".strip()
        raise PreflightError(message, leave_reason=leave_reason) from refusal
    except Exception as error:
        cause = f"{stage} raised {type(error).__name__}"
        is_bad_row = reason == "label" and isinstance(error, IndexError)
        if is_bad_row:
            cause += ", as it does for a label that is out of range"
        details = " ".join(str(error).split())[:300].rstrip(".")
        where = f" (with {row})" if row else ""
        failure = PreflightError(
            f"{cause}: {details}{where}. {advice}".strip(),
            leave_reason=LeaveReason.BAD_ROW if is_bad_row else LeaveReason.PREFLIGHT,
        )
        failure.add_note(traceback.format_exc().rstrip())
        raise failure from error
