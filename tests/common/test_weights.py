"""Any state_dict survives the trip and averages sensibly."""

import math
import shutil

import psutil
import pytest
import torch
from torch import nn

from fedloom.common.errors import BadReplyError, InputError
from fedloom.common.settings import Experiment
from fedloom.common.updates.checks import UpdateBounds, checked_delta
from fedloom.common.updates.layout import UpdateLayout
from fedloom.common.updates.weights import checksum, decode, encode, load_weights, weights_of
from fedloom.server.aggregation.aggregator import DecodedUpdate, RoundInfo
from fedloom.server.aggregation.mean import ExactMean
from support.federation import federate
from support.tasks import ModelTask

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
FLOATS += [torch.float8_e5m2, torch.complex64, torch.complex128]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16]
INTEGERS += [torch.uint32, torch.uint64]


def holder(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def average(start, *updates):
    """Take (samples, module) pairs through the server's whole path, into `start`."""
    layout, old = UpdateLayout.of(start), weights_of(start)
    total = ExactMean(RoundInfo(Experiment.from_values({}), layout, 1))
    bounds = UpdateBounds(1e4, math.inf).for_sum_of(sum(samples for samples, _ in updates))
    for samples, module in updates:
        payload = encode(weights_of(module))
        assert len(payload) <= layout.max_bytes
        total.add(DecodedUpdate(0, samples, 0, checked_delta(decode(payload), old, layout, bounds)))
    new = decode(encode(layout.add(old, total.result())))
    load_weights(start, new)
    assert checksum(weights_of(start)) == checksum(new)
    return start


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (2, 3, 1, 2)], ids=str)
def test_every_type_and_shape_is_averaged_in_its_own_type(dtype, shape):
    start, low, high = (holder(x=torch.full(shape, value).to(dtype)) for value in (4, 0, 8))
    result = average(start, (1, low), (3, high)).x
    assert (result.dtype, result.shape) == (dtype, shape)
    assert (result.to(torch.complex128) == 6).all()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "arrange",
    [
        lambda t: t.t().contiguous().t(),
        lambda t: t.repeat(1, 2)[:, ::2],
        lambda t: t.expand(2, 3, -1, -1).contiguous(memory_format=torch.channels_last),
        lambda t: torch.complex(t, t).conj(),
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse_csr(),
    ],
)
def test_every_memory_layout_keeps_its_values_and_its_layout(arrange):
    base = torch.arange(6.0).view(2, 3)
    result = average(holder(x=arrange(base)), *((1, holder(x=arrange(base * k))) for k in (2, 4))).x
    torch.testing.assert_close(result, arrange(base * 3), check_stride=True)


def test_counters_stay_exact_integers_and_booleans_follow_the_majority():
    def module(count, flags):
        return holder(count=torch.tensor(2**60 + count), flags=torch.tensor(flags))

    result = average(
        module(1, [True, False]), (2, module(4, [False, False])), (1, module(9, [True, True]))
    )
    assert result.count.item() == 2**60 + 6  # (2 * 4 + 9) / 3 = 5.67
    assert result.flags.tolist() == [False, False]


def test_a_buffer_may_keep_or_leave_an_infinity_but_not_gain_one():
    inf, nan = float("inf"), float("nan")

    def module(*values):
        return holder(x=torch.tensor(values))

    result = average(
        module(-inf, nan, inf, 1e9), (1, module(-inf, nan, 2, 1e9)), (1, module(-inf, nan, 4, 1e9))
    )
    torch.testing.assert_close(result.x, torch.tensor([-inf, nan, 3, 1e9]), equal_nan=True)
    with pytest.raises(BadReplyError, match="tensor x is not finite"):
        average(module(1.0), (1, module(inf)))


def test_a_change_that_would_overflow_the_sum_is_refused():
    with pytest.raises(BadReplyError, match="tensor x changed by more than"):
        average(holder(x=torch.tensor(0.0)), (1000, holder(x=torch.tensor(1e9))))


def test_a_model_that_cannot_be_sent_is_refused_by_name():
    with pytest.raises(InputError, match="weight has no shape yet"):
        weights_of(nn.LazyLinear(3))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.tied = nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.frozen = nn.Parameter(torch.tensor(1e6), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        self.phase = nn.Parameter(torch.ones(3, 1, dtype=torch.complex64))

    def get_extra_state(self):
        return {"note": "not a tensor"}

    def set_extra_state(self, state):
        assert state == {"note": "not a tensor"}

    def forward(self, x):
        return (self.tied(self.first(self.norm(x))).to(torch.complex64) @ self.phase).real


async def test_an_awkward_model_trains_over_grpc(tmp_path):
    task = ModelTask(Awkward, nn.functional.mse_loss)
    checkpoint = await federate(tmp_path, task=task, rounds=5, batch_size=10, lr=0.005)
    weights = checkpoint.state.weights
    assert checkpoint.metrics[-1]["test_loss"] < checkpoint.metrics[0]["test_loss"] / 4
    assert torch.equal(weights["first.weight"], weights["tied.weight"])
    assert weights["frozen"] == 1e6
    # Shards of 20, 30 and 50 make 2, 3 and 5 steps: a weighted mean of 3.8, so 4 a round.
    assert weights["norm.num_batches_tracked"].item() == 20


class Huge(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(125_000_000))

    def forward(self, x):
        return x[:, :1] * 0 + self.table[-1]


@pytest.mark.slow
async def test_a_500_mb_model_trains_over_grpc(tmp_path):
    if psutil.virtual_memory().available < 12e9:
        pytest.skip("server and client together need 12 GB of free memory")
    task = ModelTask(Huge, lambda outputs, targets: (outputs - 1).square().mean())
    checkpoint = await federate(tmp_path, task=task, sizes=(4,), lr=0.25, momentum=0)
    assert checkpoint.state.weights["table"][-2:].tolist() == [0, 0.5]
    assert checkpoint.metrics[-1]["bytes_up"] > 500e6
    shutil.rmtree(tmp_path)
