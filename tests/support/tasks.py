"""A task that is only a model and a loss, for tests that supply their own shards."""

from fedloom.common.settings import Experiment
from fedloom.common.tasks.spec import TaskSpec
from fedloom.common.tasks.task import Task
from fedloom.common.tasks.user_code import UserCode


class ModelTask(Task):
    """Counts as a built-in task. `functions` are further fields of `UserCode`."""

    accepts_user_code = False

    def __init__(self, build_model, loss=None, **functions):
        super().__init__(
            Experiment.from_values({}), TaskSpec(), UserCode(build_model, loss, **functions)
        )

    def with_experiment(self, experiment):
        """Return a copy of this task for a run with the given settings."""
        task = ModelTask(None)
        Task.__init__(task, experiment, self.spec, self.code)
        return task

    @classmethod
    def matches(cls, experiment, code):
        return False

    @classmethod
    def read_spec(cls, experiment):
        return TaskSpec()

    def read(self, path, options):
        raise NotImplementedError

    def build_model(self):
        return self.code.build_model()
