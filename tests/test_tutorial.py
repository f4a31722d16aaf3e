"""The tutorial's script runs as it stands, and its figures are what a reader will see."""

import ast
import re

import pytest
import torch

from support import ROOT, metrics

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
SCRIPT = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
QUOTED = re.findall(r"^fedloom (simulate .*?) +# ([\d.]+)%$", PAGE, re.M)
# In points of accuracy. Another processor rounds differently, and training amplifies that. A trap
# and its cure lie at least 28 points apart, so neither can pass for the other.
TOLERANCE = 5


def accuracy_of(script, capsys):
    with torch.random.fork_rng(devices=[]):
        exec(script, {})
    return float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1])


def test_the_plain_fedavg_reaches_the_quoted_accuracy(capsys):
    quoted = float(re.search(r"It ends at ([\d.]+)%", PAGE)[1])
    assert accuracy_of(SCRIPT, capsys) == pytest.approx(quoted, abs=2)


def test_sorted_shards_cost_accuracy_as_the_first_exercise_expects(capsys):
    by_class = re.search(r"split `(.+?)` in place of `train`", PAGE)[1]
    skewed = SCRIPT.replace("train.chunk", f"{by_class}.chunk")
    assert accuracy_of(skewed, capsys) < accuracy_of(SCRIPT, capsys) - 10


def test_weighing_lost_clients_destroys_the_model_as_the_second_exercise_says(capsys):
    right = SCRIPT.replace("[:5]", "[:2]")
    wrong = SCRIPT.replace("for shard in chosen:", "for shard in chosen[:2]:")
    assert accuracy_of(wrong, capsys) < accuracy_of(right, capsys) - 30


def test_each_line_went_where_the_table_says():
    rows = re.findall(r"^\| \d \| `(.+?)` \| `(.+?)` \| \[`(.+?)`\]", PAGE, re.M)
    assert len(rows) == len(re.findall(r"# \d\. ", SCRIPT)) > 0
    for line, name, path in rows:
        assert line in SCRIPT
        node = ast.parse((ROOT / path).read_text(encoding="utf-8"))
        for part in name.split("."):
            node = {getattr(child, "name", None): child for child in node.body}[part]


def test_no_quoted_accuracy_escapes_these_tests():
    assert len(re.findall(r"\d%", PAGE.replace(SCRIPT, ""))) == len(QUOTED) + 1
    assert len(re.findall(r"^fedloom simulate", PAGE, re.M)) == len(QUOTED)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "quoted"), QUOTED)
def test_each_trap_and_cure_reaches_the_quoted_accuracy(fedloom, tmp_path, command, quoted):
    fedloom.start(f"{command} --workers 1 --out run").wait(timeout=360)
    last = metrics(tmp_path / "run")[-1]
    assert 100 * float(last["test_accuracy"]) == pytest.approx(float(quoted), abs=TOLERANCE)
    if "--dp " in command:
        assert round(float(last["epsilon"])) == int(re.search(r"very weak (\d+)", PAGE)[1])
