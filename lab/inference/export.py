"""Export a saved model for other programs: as weights, as ONNX, or as a library's model folder.

The user's own code is needed only for ONNX, which includes the preparation of the inputs, and for
the adapter of a peft model that a task file builds.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...common.inference import export_instructions
from ...common.inference.chat import write_chat_adapter, write_chat_model
from ...common.inference.pretrained_export import write_adapter_folder, write_model_folder
from ...common.pretrained.classifier import PretrainedClassifier
from ...common.pretrained.specs import FineTuningSpec, import_library
from ...common.settings import MachineSettings
from ...common.settings.model import is_standard_model
from ...common.tables.schema import FILE as SCHEMA_FILE
from ...common.tasks.chat import ChatTask
from ...common.threshold import as_metadata, describe_threshold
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
    tuning = saved.tuning
    if format == "peft" and not tuning:
        return _export_own_adapter(saved, out, machine)
    if not tuning or out.suffix.lower() == ".safetensors":
        return _export_weights(saved, out)
    if format == "peft" and tuning.tune != "lora":
        raise _no_adapter_error(saved)
    if tuning.base.chat:
        return _export_language_model(saved, format, out, machine)
    if format == "peft":
        return _export_adapter(saved, tuning, out)
    return _export_model_folder(saved, tuning, out)


def _export_onnx(saved: SavedModel, out: Path, machine: MachineSettings) -> Sequence[str]:
    check_output(out, saved)
    task, model = saved.build(machine)
    exported = task.export_onnx(model, out)
    with open_output_file(out, saved, is_private=is_private_model(saved)) as file:
        file.write(exported.content)
    return [*exported.instructions, *_describe_threshold(saved)]


def _export_weights(saved: SavedModel, out: Path) -> list[str]:
    check_output(out, saved)
    with open_output_file(out, saved, is_private=is_private_model(saved)) as file:
        file.write(encode(saved.weights, as_metadata(saved.threshold)))
    if saved.tuning:
        return export_instructions.weights_file_instructions(out)
    if saved.schema:
        return [
            f"Its inputs are prepared as {saved.folder / SCHEMA_FILE} says.",
            *_describe_threshold(saved),
        ]
    return []


def _describe_threshold(saved: SavedModel) -> list[str]:
    if not (saved.schema and saved.threshold):
        return []
    rule = describe_threshold(saved.threshold, saved.schema.classes)
    return [f"{rule} The file's metadata has that threshold."]


def _export_model_folder(saved: SavedModel, tuning: FineTuningSpec, out: Path) -> list[str]:
    check_output(out, saved, is_folder=True)
    model = _build_classifier(saved, tuning)
    with open_output_folder(out, saved) as folder:
        write_model_folder(model, tuning, folder)
    return export_instructions.model_folder_instructions(tuning, out)


def _export_language_model(
    saved: SavedModel, format: str, out: Path, machine: MachineSettings
) -> list[str]:
    check_output(out, saved, is_folder=True)
    task, model = saved.build(machine)
    assert isinstance(task, ChatTask)
    write = write_chat_adapter if format == "peft" else write_chat_model
    with open_output_folder(out, saved) as folder:
        write(model, task.tokenizer, task.tuning, folder)
    return export_instructions.chat_instructions(task.tuning, out, is_adapter=format == "peft")


def _export_own_adapter(saved: SavedModel, out: Path, machine: MachineSettings) -> list[str]:
    """Export the adapter weights, such as LoRA's, of a peft model that the user's code builds."""
    if saved.schema or is_standard_model(saved.experiment.model.model):
        raise _no_adapter_error(saved)
    check_output(out, saved, is_folder=True)
    model: Any = saved.build(machine)[1]
    peft = import_library("peft")
    if not isinstance(model, peft.PeftModel):
        raise _no_adapter_error(saved)
    adapter = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter)
    in_adapter = {tensor.data_ptr() for tensor in adapter.values()}
    is_prompt = model.active_peft_config.is_prompt_learning  # Its encoder is saved as its output.
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_trained = saved.checkpoint and name not in saved.checkpoint.frozen.names
        is_trained = tensor.requires_grad or (is_trained and name.endswith("running_mean"))
        is_kept = tensor.data_ptr() in in_adapter or ".original_module." in name
        if is_trained and not (is_kept or (is_prompt and name.startswith("prompt_encoder."))):
            raise InputError(
                f"The run has also trained {name}, which peft leaves out of the adapter. Use "
                "--format safetensors, or train with that layer in peft's modules_to_save."
            )
    with open_output_folder(out, saved) as folder:
        model.save_pretrained(folder)
    return export_instructions.own_adapter_instructions(out)


def _no_adapter_error(saved: SavedModel) -> InputError:
    return InputError(
        f"--format peft writes LoRA's adapter, and {saved.folder} has none. Use --format "
        "safetensors, or train with --pretrained and --tune lora."
    )


def _export_adapter(saved: SavedModel, tuning: FineTuningSpec, out: Path) -> list[str]:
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
