"""Save a trained model for use in other programs.

It prints how to load the result.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import MachineSettings
from . import inference_arguments, terminal
from .help_screens import CommandHelp

GROUPS = [MachineSettings]
HELP = CommandHelp(
    usage="RUN --out PATH [options]",
    examples=(
        "fedloom export results --out model.onnx",
        "fedloom export runs/first --round best --out model.safetensors",
        "fedloom export results --format peft --out adapter",
    ),
    main_arguments="RUN --out --format --round --client --model --task",
)
FILE_FORMATS = ("safetensors", "onnx")  # These can be one file, which has the format as its suffix.
FORMATS = (*FILE_FORMATS, "peft")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom export`."""
    inference_arguments.add_model_arguments(parser)
    parser.add_argument(
        "--format",
        choices=FORMATS,
        metavar="NAME",
        help="safetensors, onnx or peft. safetensors holds only the weights or, for a pretrained "
        "model, is a folder that its library loads. onnx includes the preprocessing of the "
        "inputs, and runs without fedloom. peft is a folder with the LoRA adapter. By "
        "default the suffix of --out decides.",
    )
    parser.add_argument(
        "--out", type=user_path, required=True, metavar="PATH", help="File or folder to write."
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
