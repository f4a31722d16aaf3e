"""A model that ends in .squeeze() loses its batch dimension when a batch has one sample."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedloom
from support import own

X = torch.randn(
    129, 6, generator=torch.Generator().manual_seed(0)
)  # One batch of 128, and one row.
IS_POSITIVE = (X[:, 0] > 0).float()


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def strict_loss(outputs, targets):
    """Return a loss that refuses two different shapes, and that is not one of PyTorch's own."""
    return functional.binary_cross_entropy_with_logits(outputs, targets)


@pytest.mark.filterwarnings("error:Using a target size")
@pytest.mark.parametrize("test_rows", [129, 1])
@pytest.mark.parametrize(
    ("width", "targets", "loss"),
    [
        (1, X[:, 0], functional.mse_loss),
        (2, X[:, :2], nn.MSELoss()),
        (1, IS_POSITIVE, nn.BCEWithLogitsLoss()),
        (1, IS_POSITIVE, strict_loss),
        (1, IS_POSITIVE[:, None], lambda outputs, targets: strict_loss(outputs, targets.squeeze())),
        (3, X[:, :3].argmax(1), functional.cross_entropy),
    ],
)
def test_a_batch_of_one_is_trained_on_and_scored_like_any_other(width, targets, loss, test_rows):
    site = TensorDataset(X[:17], targets[:17])  # One batch of 16, and one row.
    test = TensorDataset(X[:test_rows], targets[:test_rows])
    metrics = {"rows": lambda outputs, _: len(outputs)}
    result = own.simulate(
        Squeezed(6, width), [site, site], test, loss=loss, metrics=metrics, rounds=1
    )
    row = result.history[-1]
    outputs = result.model(X[:test_rows]).detach()
    expected = loss(outputs, targets[:test_rows].squeeze())
    assert row["test_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert row["test_rows"] == test_rows
    if width == 3:
        right = outputs.argmax(-1) == targets[:test_rows]
        assert row["test_accuracy"] == pytest.approx(right.float().mean().item())


def test_the_preflight_check_accepts_batches_of_one():
    site = TensorDataset(X[:8], IS_POSITIVE[:8])
    loss = nn.BCEWithLogitsLoss()
    own.simulate(Squeezed(6, 1), [site, site], site, loss=loss, batch_size=1, rounds=1)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("batch_size", [1, 16])
def test_squeezed_outputs_are_still_refused_beside_a_column_of_targets(batch_size):
    data = TensorDataset(X, X[:, :1])
    with pytest.raises(fedloom.InputError, match="give both one shape"):
        own.simulate(Squeezed(6, 1), [data, data], data, loss=nn.MSELoss(), batch_size=batch_size)
