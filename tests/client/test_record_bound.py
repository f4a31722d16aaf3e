"""Record DP's bound on the whole path from a site's files to the sum of its clipped gradients."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fedloom
from fedloom.client.setup import build_trainer
from fedloom.common.data.user_data import UserDataSource
from fedloom.common.settings import ClientFiles, Experiment, MachineSettings
from fedloom.common.tasks.data import ClientDataRequest, LoadOptions
from fedloom.common.tasks.registry import create_task
from fedloom.common.tasks.user_code import UserCode
from support import own, tables

CLIP = 0.01  # Every gradient is larger, so each record that moves adds a whole clip.
RECORD = {"dp": "record", "dp_noise_multiplier": 1, "dp_clip": CLIP, "holdout": 0.3}
SCHEMA = """
target = {name = "ill", kind = "category", categories = ["no", "yes"]}
columns = [
    {name = "dose", kind = "number", mean = 0, scale = 1},
    {name = "ward", kind = "category", categories = ["1", "2", "none", "many"]},
]
"""


def table_settings(folder, **more):
    (folder / "schema.toml").write_text(SCHEMA)
    return {"target": "ill", "schema": folder / "schema.toml", **more}


class Rows:
    """Each record is a row. An odd one has a huge dose and a new ward."""

    group = "none"

    def settings(self, folder):
        return table_settings(folder, group=self.group, model="mlp")

    def record(self, rng, is_odd):
        return [self.row(rng, rng.randint(100), is_odd)]

    def row(self, rng, patient, is_odd):
        dose = f"{rng.normal() * (1e9 if is_odd else 1):.4f}"
        return patient, dose, "many" if is_odd else rng.randint(1, 3), rng.choice(["no", "yes"])

    def write(self, folder, records):
        rows = [row for record in records for row in record]
        columns = zip(("patient_id", "dose", "ward", "ill"), zip(*rows, strict=True), strict=True)
        return tables.save(folder / "site.csv", dict(columns)), None


class Groups(Rows):
    """Each record is a patient's rows. An odd one has more rows than one pass takes."""

    group = "patient_id"

    def record(self, rng, is_odd):
        patient = 10**17 + rng.randint(10**4)  # Several of these round to the same float.
        return [self.row(rng, patient, is_odd) for _ in range(50 if is_odd else rng.randint(1, 4))]


class Scans:
    """Each record is a 12-bit image. An odd one has a hot pixel."""

    def settings(self, folder):
        return {"classes": "a,b", "model": "linear", "image_size": 4, "grey": True, "bit_depth": 12}

    def record(self, rng, is_odd):
        pixels = rng.randint(4096, size=(4, 4)).astype(np.uint16)
        pixels[0, 0] = 65535 if is_odd else 0
        return pixels, rng.choice(["a", "b"])

    def write(self, folder, records):
        for number, (pixels, label) in enumerate(records):
            (folder / label).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / label / f"{number}.png")
        return folder, None


class Items:
    """Each record is an item of a Python data set. An odd one is huge."""

    def settings(self, folder):
        return {"dataset": "private", "model": "own"}

    def record(self, rng, is_odd):
        return torch.tensor(rng.normal(size=6) * (1e9 if is_odd else 1)).float(), rng.randint(3)

    def write(self, folder, records):
        return None, UserCode(build_model=own.net, train=UserDataSource(records, "data"))


def clipped_sum(kind, folder, records, **more):
    """Write the records, load them as a real client does, and sum all their clipped gradients."""
    (site := folder / "site").mkdir(parents=True)
    path, code = kind.write(site, records)
    task = create_task(Experiment.from_values(RECORD | kind.settings(folder) | more), code)
    machine = MachineSettings(device="cpu")
    request = ClientDataRequest(0, ClientFiles(local_data=path), LoadOptions(machine), "")
    shard = task.load_client_data(request).shard
    trainer = build_trainer(task, machine)
    clipping = trainer._clipping_class(shard)(trainer, shard)
    with clipping.hooks():
        return clipping.clipped_sum(np.arange(shard.num_records), np.random.RandomState(0))


@pytest.mark.parametrize(
    "kind", [Rows(), Groups(), Scans(), Items()], ids=lambda k: type(k).__name__
)
def test_one_record_or_group_moves_the_clipped_sum_by_no_more_than_the_bound(tmp_path, kind):
    rng = np.random.RandomState(0)
    records = [kind.record(rng, is_odd=False) for _ in range(20)]
    before = clipped_sum(kind, tmp_path / "before", records)
    moves = []
    for trial in range(4):
        at, new = rng.randint(len(records)), kind.record(rng, is_odd=trial > 0)
        others = records[:at] + records[at + 1 :]
        neighbors = {"add": [*records, new], "remove": others, "change": [*others, new]}
        for name, neighbor in neighbors.items():
            shuffled = [neighbor[index] for index in rng.permutation(len(neighbor))]
            after = clipped_sum(kind, tmp_path / f"{name}{trial}", shuffled)
            moves.append(float((after - before).norm()) / CLIP)
            assert moves[-1] <= (2 if name == "change" else 1) + 1e-3, (name, trial)
    assert max(moves) > 0.99  # The bound is reached, so the test would see it broken.


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        ([(1, "1,234", 1, "no"), (2, "0.5", 2, "yes")], {}, "row 2, column dose: .* thousands"),
        ([(1, 0.5, 1, "no"), (2, 0.7, "None", "yes")], {}, "row 3, column ward: none may be"),
        ([(11, 1, 1, "no"), (11, 2, 1, "no"), (12, 3, 1, "no")], {"group": None}, "--group none"),
        ([(1, 1, 1, "no"), ("", 2, 1, "no")], {"group": "patient_id"}, "the group is missing"),
        ([(1, 1, 1, "no")], {"holdout": 0.9999}, "leaves none to train on"),
    ],
)
def test_a_table_whose_rows_would_decide_for_each_other_is_refused(tmp_path, rows, settings, words):
    with pytest.raises(fedloom.InputError, match=words):
        clipped_sum(Rows(), tmp_path, [rows], **settings)


def test_16_bit_images_need_their_bit_depth(tmp_path):
    scan = Scans().record(np.random.RandomState(0), is_odd=False)
    with pytest.raises(fedloom.InputError, match="--bit-depth"):
        clipped_sum(Scans(), tmp_path, [scan], bit_depth=None)


def test_one_more_image_moves_no_other_into_a_folders_test_set(tmp_path, machine):
    rng, kind = np.random.RandomState(0), Scans()
    scans = [kind.record(rng, is_odd=False) for _ in range(40)]

    def training_images(size):
        (folder := tmp_path / str(size)).mkdir()
        kind.write(folder, scans[:size])
        settings = RECORD | kind.settings(folder) | {"dataset": str(folder)}
        train = create_task(Experiment.from_values(settings)).load_train(
            str(folder), LoadOptions(machine)
        )
        return {image.tobytes() for image in train.images.pixels}

    assert training_images(37) <= training_images(38) <= training_images(39) <= training_images(40)


class Centered(nn.Linear):
    """Subtracts a running mean of its inputs, which carries each record into later gradients."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("center", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.center.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.center)


def test_a_personal_buffer_that_couples_records_is_refused():
    with pytest.raises(fedloom.InputError, match="cannot cover center"):
        own.simulate(Centered, personal="center", **RECORD)
    with pytest.raises(fedloom.InputError, match="keeps statistics of its batches"):
        own.simulate(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), personal="0", **RECORD)


def test_a_named_group_is_the_unit_that_is_counted_and_stated(tmp_path):
    rng, kind = np.random.RandomState(0), Groups()
    (sites := tmp_path / "sites").mkdir()
    path, _ = kind.write(sites, [kind.record(rng, is_odd=False) for _ in range(20)])
    settings = RECORD | kind.settings(tmp_path) | {"holdout": 0, "rounds": 1, "report": True}
    result = tables.simulate(sites, tmp_path / "run", **settings, test_data=path)
    assert result.history[-1]["samples"] == 20 < len(tables.rows_of(path))
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert "with 20 groups" in page and "with the same patient_id" in page
