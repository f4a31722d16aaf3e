"""The task of classifying the texts in one column of a table."""

from pathlib import Path

from torch import nn

from ..inference.predictions import InferenceRequest, OnnxExport, Predictions, TestSet
from .pretrained import PretrainedTask
from .table import TableTask


class TextTask(PretrainedTask, TableTask):
    """Classifies texts by fine-tuning a pretrained text encoder. The data is read as a table."""

    reads_text = True

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Classify the texts given to `fedloom predict`, directly or in a table."""
        from ..inference.texts import predict_texts

        return predict_texts(model, self.schema, self.experiment, request)

    def test_set(self, request: InferenceRequest) -> TestSet:
        """Read the texts of the test table that have a class."""
        from ..inference.texts import read_test_texts

        return read_test_texts(self.schema, self.experiment, request)

    def export_onnx(self, model: nn.Module, out: Path) -> OnnxExport:
        """Convert the text encoder and its head to ONNX."""
        from ..inference.texts import text_onnx

        assert self.tuning
        return text_onnx(model, self.tuning, out)
