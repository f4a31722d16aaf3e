"""Local training by the user's own `fit`, in place of fedloom's loop."""

from ..common import seeds
from ..common.data.shard import Shard
from ..common.device import move_model, seed_device
from ..common.errors import InputError
from ..common.strategies.fedavg import LocalRound
from ..common.tasks.figures import returned
from .trainer import Corrects, Descent, Trainer


class Fitter(Trainer):
    def train_locally(self, local: LocalRound, data: Shard, key: int, hook: Corrects) -> Descent:
        assert self.task.fit
        seed = seeds.derive(self.experiment.schedule.seed, "fit", local.round, key)
        seed_device(self.device, seed)
        model, frozen = self.model.for_training(), self.model.frozen
        try:
            result: object = self.task.fit(model, data.as_given(), local)
        finally:  # Lightning leaves the model on the CPU, and a GAN may leave half of it frozen.
            move_model(model, self.device)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in self.model.parameters)
        if self.model.frozen != frozen:
            raise InputError(
                "fit has changed a parameter that the new model has frozen, or the statistics of a "
                "frozen BatchNorm in eval(), and those are in no update. Build the model with "
                "requires_grad=True and in train() for all that fit ever trains."
            )
        return {} if result is None or result is model else returned(result, "fit"), local.steps
