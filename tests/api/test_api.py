"""The public Python names, from scripts and from a notebook."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import fedloom as api
from support import EXAMPLES, free_port, hashes, metrics

QUIET = {"workers": 1, "report": False, "verbose": False, "device": "cpu"}
PARTIES = """
import sys, torch, fedloom
from torch import nn
from torch.utils.data import TensorDataset

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
inputs = torch.randn(100, 3)
a, b, test = (TensorDataset(x, x.sum(1, keepdim=True)) for x in inputs.split([30, 50, 20]))
adam = lambda parameters: torch.optim.Adam(parameters, lr=0.01)
shared = dict(loss=nn.MSELoss(), device="cpu")
run = dict(rounds=3, batch_size=8, holdout=0.2, report=False, **shared)
role, port = sys.argv[1:]
if role == "serve":
    fedloom.serve(model, test, clients=2, port=port, out=role, linger=0, dashboard_port=0, **run)
elif role == "simulate":
    fedloom.simulate(model, [a, b], test, optimizer=adam, out=role, workers=2, **run)
else:
    fedloom.join(f"127.0.0.1:{port}", model, globals()[role], optimizer=adam, **shared)
"""


def line(samples=40):
    inputs = torch.linspace(-1, 1, samples)[:, None]
    return TensorDataset(inputs, 3 * inputs)


@pytest.mark.parametrize(
    ("name", "pattern", "low", "high"),
    [
        ("images", r"Accuracy: ([\d.]+)", 0.85, 1),
        ("regression", r"error: ([\d.]+)", 30, 55),  # Always answering the mean is off by 66.
        ("strategy", r"Accuracy: ([\d.]+)", 0.8, 1),
    ],
)
@pytest.mark.slow
def test_each_example_learns(fedloom, name, pattern, low, high):
    output = fedloom.execute(sys.executable, EXAMPLES / f"{name}.py").wait()
    assert low < float(re.search(pattern, output)[1]) <= high
    assert output.count("Run folder") == 1


@pytest.mark.slow
def test_serve_and_join_give_the_bits_of_simulate(fedloom, tmp_path):
    (tmp_path / "parties.py").write_text(PARTIES)
    port, roles = free_port(), ("serve", "b", "a", "simulate")
    for process in [fedloom.execute(sys.executable, "parties.py", r, port) for r in roles]:
        process.wait()
    assert hashes(tmp_path / "serve") == hashes(tmp_path / "simulate")
    served, simulated = (metrics(tmp_path / out)[-1] for out in ("serve", "simulate"))
    assert served["holdout_loss"] == simulated["holdout_loss"] != ""


@pytest.mark.slow
def test_a_notebook_trains_a_class_that_is_defined_in_a_cell(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        "import torch, fedloom\nfrom torch import nn",
        "class Line(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.slope = nn.Parameter(torch.zeros(1))\n"
        "    def forward(self, x):\n"
        "        return self.slope * x",
        "data = [(x, 3 * x) for x in torch.linspace(-1, 1, 200)[:, None]]\n"
        "result = fedloom.simulate(Line(), data, data, loss=nn.MSELoss(), lr=0.1, batch_size=4,"
        " rounds=5, workers=2, report=False)",
        "print(isinstance(result.model, Line), round(result.model.slope.item()))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    assert "Round 5/5" in "".join(output.text for output in notebook.cells[2].outputs)
    assert notebook.cells[3].outputs[0].text == "True 3\n"


def test_the_callers_model_and_generator_are_left_alone_and_only_out_resumes():
    model = nn.Linear(1, 1)
    before, state = model.weight.item(), torch.get_rng_state()

    def train(**settings):
        return api.simulate(model, line(), line(), loss=nn.MSELoss(), clients=2, **QUIET | settings)

    first, second = train(rounds=2), train(rounds=2)
    assert model.weight.item() == before != first.model.weight.item()
    assert torch.equal(state, torch.get_rng_state())
    assert first.folder != second.folder and hashes(first.folder) == hashes(second.folder)
    longer = train(rounds=3, out=first.folder)
    assert longer.history[:3] == first.history and len(longer.history) == 4


def test_an_own_optimizer_keeps_its_rate_and_a_strategy_its_revision():
    class Halved(api.FedAvg):
        def revise(self, local, delta):
            return delta / 2

    nn.init.zeros_((model := nn.Linear(1, 1, bias=False)).weight)
    one = [(torch.ones(1), torch.ones(1))]
    result = api.simulate(
        model,
        [one, one],
        loss=lambda outputs, targets: -outputs.mean(),  # The gradient is always -1.
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=4),
        strategy=Halved(),
        **QUIET | {"rounds": 2, "lr_decay": 0.5, "lr_decay_every": 1},
    )
    assert result.model.weight.item() == (4 + 2) / 2
    assert [row["lr"] for row in result.history[1:]] == [4, 2]


def test_a_stream_of_nested_inputs_with_no_scores_at_all_trains_and_reports():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([({"x": torch.tensor([n / 10]), "id": "a"}, n % 2) for n in range(40)])

    class Picky(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["x"])

    settings = QUIET | {"clients": 2, "rounds": 1, "holdout": 0, "report": True}
    result = api.simulate(Picky(1, 2), Stream(), **settings)
    assert result.history[-1]["samples"] == 40 and (result.folder / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"round": 3}, "Did you mean rounds"),
        ({"fraction": 2}, "fraction is 2"),
        ({"train": TensorDataset(torch.zeros(200, 1))}, "no targets.*training_step"),
        ({"train": (torch.zeros(3), torch.zeros(4))}, "differ in length"),
        ({"fit": print, "optimizer": torch.optim.Adam}, "fit takes the place of optimizer"),
        ({"on_round": 3}, "on_round should be a function"),
        ({"optimizer": torch.optim.LBFGS}, "For LBFGS.*give fit"),
        ({"train": [line(), []]}, r"train\[1\] should be a Dataset"),
        ({"train": [line(), line()], "clients": 3}, "train has 2"),
        ({"dataset": "mnist"}, "Both train and dataset"),
        ({"model": None}, "give your own model too"),
        ({"model": nn.Linear(1, 1).requires_grad_(False)}, "no parameter to train"),
        ({"optimizer": torch.optim.Adam(nn.Linear(1, 1).parameters())}, "should be a function"),
        ({"optimizer": torch.optim.Adam, "lr": 0.1}, "Set it in your own"),
        ({"optimizer": torch.optim.Adam, "strategy": "scaffold"}, "only for SGD"),
        ({"strategy": api.FedAvg}, "an instance"),
        ({"metrics": {"r 2": max}}, "cannot be called 'r 2'"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.simulate(**{"model": nn.Linear(1, 1), "train": line(200)} | QUIET | arguments)


def test_every_public_name_exists_and_importing_needs_no_torch():
    assert all(getattr(api, name) for name in api.__all__)
    check = "import sys, fedloom; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
