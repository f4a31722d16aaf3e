"""Label images with a run's model."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Machine
from ..common.text import plain
from . import kept, terminal

GROUPS = [Machine]


def add_arguments(parser: ArgumentParser) -> None:
    kept.add_arguments(parser)
    parser.add_argument(
        "images", nargs="+", type=user_path, metavar="IMAGE", help="An image, or a folder of them."
    )
    parser.add_argument("--top", type=int, default=3, help="How many classes. (default: 3)")


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.data.folder_layout import images_in
    from ..common.data.folders import scale_for
    from ..common.data.image_files import read_images

    if arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, and should be 1 or more.")
    files = [f for path in arguments.images for f in (images_in(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"There is no image in {arguments.images[0]}.")
    model = kept.open_model(values, arguments)
    if not model.dataset:
        raise InputError("This run's task reads its own data. Use its model in Python.")
    classes = model.dataset.classes
    scale = scale_for(files, model.dataset.root or model.experiment.files.test_data)
    pixels = read_images(files, model.dataset.shape, scale)
    answers = [
        dict(sorted(zip(classes, row, strict=True), key=lambda pair: -pair[1])[: arguments.top])
        for row in model.probabilities(pixels).tolist()
    ]
    if arguments.json:
        pairs = zip(files, answers, strict=True)
        print(json.dumps([{"image": str(f), "probabilities": a} for f, a in pairs], indent=2))
        return
    for line in scale.notes:
        terminal.say(line)
    for file, answer in zip(files, answers, strict=True):
        listed = ", ".join(f"{plain(name)} {chance:.1%}" for name, chance in answer.items())
        terminal.say(f"{plain(str(file))}: {listed}")
