"""A tuned pretrained model, built from a run's folder alone: with no network, and no base."""

from functools import partial

from ...common.errors import InputError
from ...common.pretrained.base import FILE
from ...common.pretrained.classifier import Classifier
from ...common.tasks.task import Task
from ...common.updates.layout import Layout, first_difference
from ...common.updates.weights import load_weights
from .stored import Stored


def tuned_task(stored: Stored) -> Task:
    assert stored.tuning
    tuning = stored.tuning
    return Task(partial(Classifier, tuning), classes=tuning.classes, tuning=tuning)


def tuned_model(stored: Stored) -> Classifier:
    """On the CPU, ready to answer."""
    model, weights, signature = (
        tuned_task(stored).initial_model(0),
        stored.weights,
        Layout().signature,
    )
    assert isinstance(model, Classifier)
    if difference := first_difference(signature(model.state_dict()), signature(weights), "that"):
        raise InputError(
            f"The model in {stored.folder} does not fit its {FILE}: {difference}. Restore both as "
            "one run wrote them, and use the libraries' versions that the run had."
        )
    if not all(weights[name].isfinite().all() for name, _ in model.named_parameters()):
        raise InputError(
            f"The model in {stored.folder} has weights that are not finite. "
            "Choose an earlier --round, or train with a lower --lr."
        )
    load_weights(model, weights)
    return model.eval()
