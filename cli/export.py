"""Write a run's model to a file or a folder, for other programs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import MachineSettings
from . import inference_arguments, terminal

GROUPS = [MachineSettings]
FILE_FORMATS = ("safetensors", "onnx")  # These can be one file, which has the format as its suffix.
FORMATS = (*FILE_FORMATS, "peft")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom export`."""
    inference_arguments.add_model_arguments(parser)
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="safetensors has only the weights or, for a pretrained model, is a folder that its "
        "library loads. onnx also prepares the inputs, and runs without fedloom. peft is a folder "
        "with LoRA's adapter. Unset: the suffix of --out.",
    )
    parser.add_argument(
        "--out", type=user_path, required=True, metavar="PATH", help="The file or folder to write."
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Export the saved model that the arguments name, and print how to load the result."""
    format = _choose_format(arguments.format, arguments.out)
    from ..lab.inference.export import export

    saved = inference_arguments.load_saved_model(arguments)
    instructions = export(saved, format, arguments.out, MachineSettings.from_values(values))
    terminal.say(f"Wrote {saved} to {arguments.out}.", "bold")
    for line in instructions:
        terminal.say(line)


def _choose_format(requested: str | None, out: Path) -> str:
    """Return the export format that --format or the suffix of --out names. They must not differ."""
    suffix = out.suffix.lower().removeprefix(".")
    format = requested or suffix
    if format not in FORMATS:
        raise InputError(
            f"The name {out} does not end in a format. Add --format {' or '.join(FORMATS)}."
        )
    if suffix in FILE_FORMATS and suffix != format:
        advice = f"End its name with .{format}" if format in FILE_FORMATS else "Name a folder"
        raise InputError(f"--format is {format}, and --out is {out}. {advice}.")
    return format
