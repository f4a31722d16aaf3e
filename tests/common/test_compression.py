"""Compressed uploads: their size, their error, and what becomes of the error."""

import zlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedloom.common import wire
from fedloom.common.errors import BadReplyError
from fedloom.common.settings import CompressionSettings
from fedloom.common.strategies.fedavg import FedAvg
from fedloom.common.updates.codecs import build_codec
from fedloom.common.updates.layout import UpdateLayout
from fedloom.common.updates.weights import encode
from support import hashes, metrics
from support.federation import Federation, federate, flat


def codec(kind, **settings):
    return build_codec(UpdateLayout(), CompressionSettings(compress=kind, **settings), FedAvg())


TOPK = codec("topk")


def values(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("kind, ratio", [("fp16", 1.99), ("int8", 3.9), ("topk", 10)])
def test_even_noise_shrinks(kind, ratio):
    packed = codec(kind).pack(values(100_000))
    assert 400_000 / len(encode(packed)) > ratio


@given(st.integers(1, 1000), st.integers(0, 99), st.sampled_from([0, 1e-3, 1, 100]))
def test_each_value_comes_back_within_half_a_step(size, seed, scale):
    delta = scale * values(size, seed)
    for kind, error in ("fp16", 1 / 2048), ("int8", 1 / 254), ("topk", 1 / 14):
        both = codec(kind, topk_ratio=1)
        back = both.unpack(both.pack(delta), size)
        assert (back - delta).abs().max() <= 1.001 * error * delta.abs().max() + 3e-8


def test_topk_keeps_the_largest():
    delta = torch.tensor([0.5, -7, 1, 3.2, 0, -1.5, 2, 0.1, -4.6, 1])
    assert TOPK.unpack(TOPK.pack(delta), 10).tolist() == [0, -7, 0, 3, 0, 0, 0, 0, -5, 0]


@pytest.mark.parametrize(
    "stream", [b"", b"no zlib", zlib.compress(bytes(9)), zlib.compress(bytes(10**7))], ids=len
)
def test_a_stream_of_the_wrong_length_is_refused(stream):
    packed = {"values": torch.tensor(list(stream), dtype=torch.uint8), "steps": torch.ones(1)}
    with pytest.raises(BadReplyError):
        TOPK.unpack(packed, 10)


async def test_what_topk_leaves_out_is_sent_later(tmp_path):
    # The gradient hardly changes, so without feedback one weight of the four would get every turn.
    slow = {"sizes": (50,), "lr": 1e-4, "rounds": 40}
    start = flat(
        (await federate(tmp_path / "start", **slow | {"lr": 1e-30, "rounds": 1})).state.weights
    )
    whole = flat((await federate(tmp_path / "whole", **slow)).state.weights) - start
    sparse = await federate(tmp_path / "sparse", compress="topk", topk_ratio=0.25, **slow)
    assert (flat(sparse.state.weights) - start - whole).norm() < 0.1 * whole.norm()
    assert whole.abs().sort().values[:3].norm() > 0.3 * whole.norm()


@pytest.mark.parametrize("kind", ["fp16", "int8", "topk"])
async def test_an_update_that_is_not_finite_is_refused(tmp_path, kind):
    federation = Federation(tmp_path, compress=kind)
    federation.shards[1].targets[0] = float("nan")
    async with federation:
        await federation.clients(3)
        row = (await federation.finish()).metrics[1]
    assert row["participants"] == 2 and "not finite" in federation.texts("refusal")[0]
    replies = [replace(r, size=len(wire.encode_tensors(u))) for *_, r, u in federation.sent]
    sent = sum(wire.network_size(reply) + reply.size for reply in replies)
    assert row["bytes_up"] == sent


def test_run_and_simulate_agree_and_upload_a_tenth(fedloom, tmp_path):
    flags = "--dataset digits --clients 4 --rounds 4 --norm-layer batch --compress topk"
    for process in [fedloom.start(f"{c} {flags} --out {c}") for c in ("run", "simulate")]:
        process.wait()
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulate")
    assert all(
        int(r["bytes_down"]) > 10 * int(r["bytes_up"]) for r in metrics(tmp_path / "run")[1:]
    )
