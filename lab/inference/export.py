"""Export a saved model for other programs: as weights, as ONNX, or as a library's model folder.

Only ONNX includes the preparation of the inputs, so only ONNX needs the run's Task. The other
formats work without the user's code, whatever kind of data the model was trained on.
"""

from collections.abc import Sequence
from pathlib import Path

from ...common.errors import InputError
from ...common.inference import export_instructions
from ...common.inference.pretrained_export import write_adapter_folder, write_model_folder
from ...common.pretrained.classifier import PretrainedClassifier
from ...common.pretrained.specs import FineTuningSpec
from ...common.settings import MachineSettings
from ...common.tables.schema import FILE as SCHEMA_FILE
from ...common.updates.weights import encode
from .load import SavedModel
from .output_path import check_output, is_private_model, open_output_file, open_output_folder


def export(saved: SavedModel, format: str, out: Path, machine: MachineSettings) -> Sequence[str]:
    """Write a saved model to `out`, and return the lines that tell the user how to use it.

    `format` is "safetensors", "onnx" or "peft". In safetensors format, a pretrained model becomes a
    folder unless the name of `out` ends in .safetensors.
    """
    if format == "onnx":
        return _export_onnx(saved, out, machine)
    if format == "peft":
        return _export_adapter(saved, out)
    if saved.tuning and out.suffix.lower() != ".safetensors":
        return _export_model_folder(saved, saved.tuning, out)
    return _export_weights(saved, out)


def _export_onnx(saved: SavedModel, out: Path, machine: MachineSettings) -> Sequence[str]:
    check_output(out, saved)
    task, model = saved.build(machine)
    exported = task.export_onnx(model, out)
    with open_output_file(out, saved, is_private=is_private_model(saved)) as file:
        file.write(exported.content)
    return exported.instructions


def _export_weights(saved: SavedModel, out: Path) -> list[str]:
    check_output(out, saved)
    with open_output_file(out, saved, is_private=is_private_model(saved)) as file:
        file.write(encode(saved.weights))
    if saved.tuning:
        return export_instructions.weights_file_instructions(out)
    if saved.schema:
        return [f"Its inputs are prepared as {saved.folder / SCHEMA_FILE} says."]
    return []


def _export_model_folder(saved: SavedModel, tuning: FineTuningSpec, out: Path) -> list[str]:
    check_output(out, saved, is_folder=True)
    model = _build_classifier(saved, tuning)
    with open_output_folder(out, saved) as folder:
        write_model_folder(model, tuning, folder)
    return export_instructions.model_folder_instructions(tuning, out)


def _export_adapter(saved: SavedModel, out: Path) -> list[str]:
    tuning = saved.tuning
    if not tuning or tuning.tune != "lora":
        raise InputError(
            f"--format peft writes LoRA's adapter, and {saved.folder} has none. Use --format "
            "safetensors, or train with --pretrained and --tune lora."
        )
    check_output(out, saved, is_folder=True)
    model = _build_classifier(saved, tuning)
    with open_output_folder(out, saved) as folder:
        write_adapter_folder(model, tuning, folder)
    return export_instructions.adapter_instructions(tuning, model, out)


def _build_classifier(saved: SavedModel, tuning: FineTuningSpec) -> PretrainedClassifier:
    """Build the fine-tuned model from pretrained.json and the saved weights, with no download."""
    model = PretrainedClassifier(tuning)
    saved.load_into(model)
    return model
