"""Which of a model's layers its author has put in evaluation mode."""

from torch import nn


class Modes:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._flags = [(module, module.training) for module in model.modules()]

    def restore(self) -> None:
        for module, training in self._flags:
            module.training = training

    def train(self) -> None:
        """A layer in eval() stays so. If the whole model was, it has only been loaded or scored."""
        self._model.train()
        for module, training in self._flags if self._flags[0][1] else ():
            module.training &= training
