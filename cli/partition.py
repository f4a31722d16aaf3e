"""Print and draw how the data would be split into shards, without training."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rich.table import Table

from ..common.files import user_path
from ..common.settings import DataSettings, Experiment, Seed, Storage
from ..common.text import count, printable
from . import terminal

GROUPS = [DataSettings, Seed, Storage]
MOST_ROWS = 50


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=user_path, metavar="FOLDER", help="For partition.csv and partition.png."
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.data.partition import partition
    from ..common.data.store import load_images
    from ..common.tasks.origin import origin_of
    from ..lab.reports.report import write_partition

    data, seed = DataSettings.pick(values), Seed.pick(values).seed
    dataset = origin_of(Experiment.pick(values)).dataset_to_split()
    with terminal.live_display():
        train = load_images(dataset, "train", Storage.pick(values), terminal.show_progress)
    for line in train.notes:
        terminal.say(line)
    split = partition(train.labels, len(dataset.classes), data, seed)
    name = split.fingerprint(train.fingerprint)

    terminal.say(f"{dataset.name} ({data.split_name}), seed {seed}, partition_hash {name}", "bold")
    table = Table(box=None, header_style="bold", pad_edge=False, collapse_padding=True)
    for header in "shard", *dataset.classes, "total":
        table.add_column(printable(header), justify="right")
    for shard, row in enumerate(split.counts.T[:MOST_ROWS]):
        table.add_row(*map(str, (shard, *row, row.sum())))
    terminal.print_table(table)
    if data.clients > MOST_ROWS:
        terminal.say(f"and {count(data.clients - MOST_ROWS, 'more shard')}")
    out = arguments.out or Path("runs", f"partition_{Path(dataset.name).name}_{name[:6]}")
    write_partition(dict(zip(dataset.classes, split.counts.tolist(), strict=True)), out)
    terminal.say(f"partition.csv and partition.png are in {out}")
