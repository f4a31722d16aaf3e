"""Show how a data set would be split among the clients.

It prints and plots the number of images of each class at each client, and does not train.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from ..common.files import user_path
from ..common.settings import CacheSettings, DataSettings, Experiment, SeedSettings
from ..common.settings.data import ColumnName
from ..common.settings.group import NameList, Section, SettingsGroup
from ..common.text import pluralize, replace_controls
from . import terminal
from .help_screens import CommandHelp


class LayoutSettings(SettingsGroup):
    """The flags of `fedloom partition` that say how to read a user's own images.

    In the other commands, these flags belong to other groups of settings.
    """

    section = Section.DATA

    classes: NameList | None = None
    """Class names, such as cat,dog."""
    site_column: ColumnName | None = None
    """Column of writers, for images in Parquet files. The natural partition makes one client for
    each writer."""


GROUPS = [DataSettings, LayoutSettings, SeedSettings, CacheSettings]
HELP = CommandHelp(
    usage="[options]",
    examples=(
        "fedloom partition --dataset digits --alpha 0.1",
        "fedloom partition --dataset mnist --partition sorted --clients 20",
        "fedloom partition --dataset photos --clients 5 --out runs/split",
    ),
    main_arguments=(
        "--dataset --clients --partition --alpha --min-classes --min-samples --seed "
        "--data-dir --out --config"
    ),
)
MAX_PRINTED_SHARDS = 50


def add_arguments(parser: ArgumentParser) -> None:
    """Add the `--out` flag, which this command does not share with the settings."""
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FOLDER",
        help="Folder for partition.csv and partition.png.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Partition the training set, print each shard's class counts, and save them with a plot."""
    from ..common.data.image_batches import ImageSource
    from ..common.tasks.data import LoadOptions
    from ..common.tasks.images import ImageTask
    from ..common.tasks.registry import create_task
    from ..lab.reports.report import write_partition
    from ..lab.simulation.work_items import refuse_private_data

    refuse_private_data(Experiment.from_values(values))
    experiment = Experiment.from_values(ImageTask.complete_settings(values))
    settings = experiment.data
    task = create_task(experiment)
    with terminal.live_display():
        options = LoadOptions(CacheSettings.from_values(values), terminal.show_progress)
        train = task.load_train(settings.dataset, options)
    assert isinstance(train, ImageSource)
    writers = train.images.writers
    for line in task.describe_sources({"training": train}):
        terminal.say(line)
    classes, partition = task.partition(train, known_hash="")
    partition_hash = partition.fingerprint(train.fingerprint)

    title = f"{settings.dataset} ({settings.split_name}), seed {experiment.schedule.seed}"
    terminal.say(f"{title}, partition_hash {partition_hash}", "bold")
    terminal.say("The number of training samples of each class in each shard:")
    table = Table(box=None, header_style="bold", pad_edge=False, collapse_padding=True)
    for header in "writer" if writers else "shard", *classes, "total":
        table.add_column(replace_controls(header), justify="right")
    for shard, counts in enumerate(partition.counts.T[:MAX_PRINTED_SHARDS]):
        name = writers[shard] if writers else shard
        table.add_row(*(Text(str(cell)) for cell in (name, *counts, counts.sum())))
    terminal.print_table(table)
    if settings.clients > MAX_PRINTED_SHARDS:
        terminal.say(f"and {pluralize(settings.clients - MAX_PRINTED_SHARDS, 'more shard')}")
    default_out = Path("runs", f"partition_{Path(settings.dataset).name}_{partition_hash[:6]}")
    out = arguments.out or default_out
    counts_by_class = dict(zip(classes, partition.counts.tolist(), strict=True))
    write_partition(experiment, counts_by_class, out, terminal.say, writers)
    terminal.say(f"partition.csv and partition.png are in {out}")
