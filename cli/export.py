"""Write a run's model to one file, for other programs."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Machine
from ..common.text import count, listed
from . import kept, terminal

if TYPE_CHECKING:
    from ..lab.reports.stored import Stored

GROUPS = [Machine]
FORMATS = ("safetensors", "onnx")


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser, reads_data=False)
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="safetensors has only the weights. onnx also prepares the inputs, and runs without "
        "fedloom. Unset: as the name in --out ends.",
    )
    parser.add_argument(
        "--out", type=user_path, required=True, metavar="PATH", help="The file to write."
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..lab.models.destination import check_destination, writing

    out, ending = arguments.out, arguments.out.suffix.lower().removeprefix(".")
    if (kind := arguments.format or ending) not in FORMATS:
        raise InputError(f"The name {out} says no format. Add --format {' or '.join(FORMATS)}.")
    if ending in FORMATS and ending != kind:
        raise InputError(f"--format is {kind}, and --out is {out}. End its name with .{kind}.")
    stored = kept.find(arguments)
    check_destination(out, stored)
    content, advice = _onnx(stored, values, arguments) if kind == "onnx" else _weights(stored)
    with writing(out) as file:
        file.write(content)
    terminal.say(f"Wrote {stored} to {out}.", "bold")
    if advice:
        terminal.say(advice)


def _weights(stored: "Stored") -> tuple[bytes, str]:
    from ..common.updates.weights import encode

    advice = f"Its inputs are prepared as {stored.folder / 'schema.toml'} says."
    return encode(stored.weights), advice if stored.schema else ""


def _onnx(stored: "Stored", values: dict[str, Any], arguments: Namespace) -> tuple[bytes, str]:
    from ..lab.models.image_onnx import image_onnx
    from ..lab.models.table_onnx import table_onnx

    if stored.schema:
        names = [field.name for field in stored.schema.columns]
        return table_onnx(kept.open_table_model(stored, values, arguments)), (
            f"It has {count(len(names), 'input')} ({listed(names)}). Numbers are doubles, NaN if "
            "missing. Categories are strings, empty if missing."
        )
    model = kept.open_model(stored, values, arguments)
    content = image_onnx(model)
    assert model.dataset
    height, width, channels = model.dataset.shape
    return content, f"Its input is image: uint8, of shape [rows, {height}, {width}, {channels}]."
