"""Files, paths and names that are wrong in odd ways get one line, which cannot drive a terminal."""

import pytest
from PIL import Image

from fedloom.cli.main import parse
from fedloom.client.transport.channel import read_invite
from fedloom.common.errors import InputError
from fedloom.common.settings import AccessSettings, ServerAddressSettings

CONFIGS = {
    "nested too deeply": "lr = " + "[" * 5000 + "]" * 5000,
    "nested too deeply.": "a" + ".a" * 100_000 + " = 1",
    "thousands of digits": "rounds = " + "9" * 5000,
    "too large to show": "rounds = 0x" + "f" * 5000,
    "larger than 1 MiB": "#" * (2 << 20),
    "unknown user": "out = '~nobody-here/x'",
    "no path can have": 'out = "a\\u0000b"',
    "?[2J in ": '"\\u001b[2J" = 1',
}


@pytest.mark.parametrize("message", CONFIGS)
def test_an_odd_config_file_gets_one_short_line(tmp_path, message):
    (path := tmp_path / "c.toml").write_text(CONFIGS[message])
    with pytest.raises(InputError) as error:
        parse(["simulate", "--config", str(path)])
    assert message in str(error.value) and len(str(error.value)) < 400


@pytest.mark.parametrize(
    "words",
    [
        "simulate --out ~nobody-here/x",
        "simulate --config ~nobody-here/x",
        "simulate --rounds " + "9" * 5000,
        "simulate --out " + "x" * 5000,
        "client --state-dir ~nobody-here/x",
        "partition --out ~nobody-here/x",
        "report ~nobody-here/x",
        "evaluate ~nobody-here/x",
        "sweep ~nobody-here/x",
    ],
    ids=lambda words: words[:40],
)
def test_an_odd_flag_gets_one_short_line(words):
    with pytest.raises(InputError) as error:
        parse(words.split())
    assert len(str(error.value)) < 400


def test_a_huge_invite_file_is_not_read(tmp_path):
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="larger than 1 MiB"):
        read_invite(ServerAddressSettings(), AccessSettings(invite_file=path))


def test_no_command_prints_an_escape_code_from_a_folders_name(fedloom, tmp_path):
    name = "x\x1b[2Jy"
    for label, kind in enumerate(["cat", f"dog{name}"]):
        (folder := tmp_path / name / kind).mkdir(parents=True)
        for index in range(12):
            Image.new("RGB", (8, 8), (index, 200 * label, 0)).save(folder / f"{index}.png")
    data = "--dataset", name, "--clients", 1, "--image-size", 8
    outputs = [
        fedloom.start("simulate --rounds 1 --model mlp --out", f"run{name}", *data).wait(),
        fedloom.start("partition", *data).wait(),
        fedloom.start("predict", f"run{name}", folder).wait(),
        fedloom.start("evaluate", f"gone{name}").wait(2),
    ]
    assert all("x?[2Jy" in output and "\x1b" not in output for output in outputs)
