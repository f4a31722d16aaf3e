"""Write a run's model to a file or a folder, for other programs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Machine
from ..common.text import count, listed
from . import kept, terminal

if TYPE_CHECKING:
    from ..lab.reports.stored import Stored

GROUPS = [Machine]
ENDINGS = ("safetensors", "onnx")  # of the formats that can be one file
FORMATS = (*ENDINGS, "peft")


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser, reads_data=False)
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="safetensors has only the weights or, for a pretrained model, is a folder that its "
        "library loads. onnx also prepares the inputs, and runs without fedloom. peft is a folder "
        "with LoRA's adapter. Unset: as the name in --out ends.",
    )
    parser.add_argument(
        "--out", type=user_path, required=True, metavar="PATH", help="The file or folder to write."
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..lab.models.destination import check_destination, writing

    out, ending = arguments.out, arguments.out.suffix.lower().removeprefix(".")
    if (kind := arguments.format or ending) not in FORMATS:
        raise InputError(f"The name {out} says no format. Add --format {' or '.join(FORMATS)}.")
    if ending in ENDINGS and ending != kind:
        cure = f"End its name with .{kind}" if kind in ENDINGS else "Name a folder"
        raise InputError(f"--format is {kind}, and --out is {out}. {cure}.")
    stored = kept.find(arguments)
    if kind == "peft" or (stored.tuning and kind == "safetensors" and ending != kind):
        advice = _folder(stored, out, is_adapter=kind == "peft")
    else:
        check_destination(out, stored)
        content, advice = (
            _onnx(stored, values, arguments) if kind == "onnx" else _weights(stored, out)
        )
        with writing(out) as file:
            file.write(content)
    terminal.say(f"Wrote {stored} to {out}.", "bold")
    for line in advice:
        terminal.say(line)


def _folder(stored: "Stored", out: Path, is_adapter: bool) -> list[str]:
    from ..lab.models.folder_destination import check_folder, writing_folder
    from ..lab.models.library_folder import write_adapter, write_whole
    from ..lab.models.loading_lines import adapter_lines, whole_lines
    from ..lab.reports.tuned import tuned_model

    if not (tuning := stored.tuning) or (is_adapter and tuning.tune != "lora"):
        raise InputError(
            f"--format peft writes LoRA's adapter, and {stored.folder} has none. Use --format "
            "safetensors, or train with --pretrained and --tune lora."
        )
    check_folder(out, stored)
    model = tuned_model(stored)
    with writing_folder(out) as draft:
        (write_adapter if is_adapter else write_whole)(model, tuning, draft)
    return adapter_lines(tuning, model, out) if is_adapter else whole_lines(tuning, out)


def _weights(stored: "Stored", out: Path) -> tuple[bytes, list[str]]:
    from ..common.updates.weights import encode
    from ..lab.models.loading_lines import weights_lines

    if stored.tuning:
        return encode(stored.weights), weights_lines(out)
    advice = f"Its inputs are prepared as {stored.folder / 'schema.toml'} says."
    return encode(stored.weights), [advice] if stored.schema else []


def _onnx(
    stored: "Stored", values: dict[str, Any], arguments: Namespace
) -> tuple[bytes, list[str]]:
    from ..lab.models.image_onnx import image_onnx
    from ..lab.models.loading_lines import onnx_lines
    from ..lab.models.merging import merge_lora
    from ..lab.models.table_onnx import table_onnx
    from ..lab.models.text_onnx import text_onnx

    lines = onnx_lines(stored.tuning, arguments.out) if stored.tuning else []
    if stored.schema and stored.tuning:
        return text_onnx(stored), [
            "Its inputs are input_ids and attention_mask: int64, of shape [rows, tokens].",
            *lines,
        ]
    if stored.schema:
        names = [field.name for field in stored.schema.columns]
        return table_onnx(kept.open_table_model(stored, values, arguments)), [
            f"It has {count(len(names), 'input')} ({listed(names)}). Numbers are doubles, NaN if "
            "missing. Categories are strings, empty if missing."
        ]
    model = kept.open_model(stored, values, arguments)
    if stored.tuning:
        merge_lora(model.model)
    content = image_onnx(model)
    assert model.dataset
    height, width, channels = model.dataset.shape
    shape = f"[rows, {height}, {width}, {channels}]"
    return content, [f"Its input is image: uint8, of shape {shape}.", *lines]
