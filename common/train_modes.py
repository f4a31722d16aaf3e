"""Preserves the train() and eval() modes that a model's author chose for individual layers."""

from torch import nn


class TrainModeSnapshot:
    """A record of which layers of a model are in training mode and which in evaluation mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._model_was_training = model.training
        self._flags = [(module, module.training) for module in model.modules()]

    def restore(self) -> None:
        """Put every layer back in the mode that it had when the snapshot was taken."""
        for module, was_training in self._flags:
            module.training = was_training

    def train(self) -> None:
        """Call `model.train()`, but leave layers that the author put in eval() in that mode.

        If the whole model was in eval(), it had only been loaded or scored, so all layers train.
        """
        self._model.train()
        if self._model_was_training:
            for module, was_training in self._flags:
                module.training &= was_training


def constant_buffers(model: nn.Module) -> set[str]:
    """Return the names of the model's buffers that do not change during training.

    These are the running statistics of BatchNorm layers that are frozen and stay in eval() mode,
    or all buffers if the model sets the attribute `has_constant_buffers`.
    """
    names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    if getattr(model, "has_constant_buffers", False):
        return set(names)
    frozen_norms = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        and not any(parameter.requires_grad for parameter in layer.parameters())
    }
    if not frozen_norms:
        return set()
    snapshot = TrainModeSnapshot(model)
    snapshot.train()  # A model may override train() to keep these layers in eval() mode.
    in_eval_mode = {name for name, layer in frozen_norms.items() if not layer.training}
    snapshot.restore()
    return {name for name in names if name.rpartition(".")[0] in in_eval_mode}
