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


def constant_buffers(model: nn.Module) -> set[str]:
    """Those that training leaves alone: the statistics of a frozen BatchNorm that is in eval()."""
    names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    if getattr(model, "has_constant_buffers", False):
        return set(names)
    frozen = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        and not any(each.requires_grad for each in layer.parameters())
    }
    if not frozen:
        return set()
    modes = Modes(model)
    modes.train()  # The model's own train() may be what keeps them in eval().
    still = {name for name, layer in frozen.items() if not layer.training}
    modes.restore()
    return {name for name in names if name.rpartition(".")[0] in still}
