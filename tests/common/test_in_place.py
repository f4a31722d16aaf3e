"""The safetensors format without copies, and an update in blocks, against the library and torch."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedloom.common.errors import BadReplyError
from fedloom.common.federation import PartialSum
from fedloom.common.updates import layout as layouts
from fedloom.common.updates.checks import UpdateBounds, checked_delta
from fedloom.common.updates.layout import UpdateLayout
from fedloom.common.updates.weights import checksum, decode, encode, weights_of
from fedloom.common.updates.zero_copy import TYPES, SafetensorsView, views_of
from fedloom.server.aggregation.update_metrics import add_to_drift, client_drift

KINDS = st.tuples(st.sampled_from(list(TYPES.values())), st.lists(st.integers(0, 3), max_size=3))
MODELS = st.dictionaries(st.text(max_size=5), KINDS, max_size=5).map(
    lambda kinds: {
        name: torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
        for name, (dtype, shape) in kinds.items()
    }
)


@given(MODELS, st.integers(1, 200))
def test_the_library_reads_what_is_encoded_in_any_chunks_and_the_reverse(weights, size):
    encoded = SafetensorsView(weights)
    chunks = [encoded[start : start + size] for start in range(0, len(encoded), size)]
    assert b"".join(chunks) == encoded[:] and len(encoded) == sum(map(len, chunks))
    assert checksum(decode(encoded[:])) == checksum(views_of(encode(weights))) == checksum(weights)


def test_views_are_the_bytearrays_own_memory_and_leave_bytes_alone():
    payload = encode({"w": torch.zeros(2)})
    buffer = bytearray(payload)
    for each in payload, buffer:
        views_of(each)["w"].fill_(3)
    assert (decode(payload)["w"].sum(), decode(bytes(buffer))["w"].sum()) == (0, 6)


def forged(header, values=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + values


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xff" * 16,
        forged([]),
        forged({"w": 1}),
        forged({"w": entry(dtype="F33")}),
        forged({"w": entry(shape=[-1])}),
        forged({"w": entry(shape=[-1, -2])}),
        forged({"w": entry(shape=[2.0])}),
        forged({"w": entry(shape="")}, bytes(4)),
        forged({"w": entry(shape=[3], offsets=[0, 12])}),
        forged({"w": entry(shape=[2**39] * 3 + [0], offsets=[0, 0])}, b""),
        forged({"w": entry(), "v": entry()}),
        forged({"w": entry(offsets=[4, 12])}, bytes(12)),
        forged({"w": entry()}, bytes(9)),
        (10**5).to_bytes(8, "little") + b"[" * 10**5,
    ],
    ids=lambda payload: repr(payload[8:70]),
)
def test_what_the_library_refuses_is_refused(payload):
    for read in decode, views_of:
        with pytest.raises(ValueError, match="not valid safetensors"):
            read(payload)


@pytest.mark.parametrize("name", ["w", "ww", "www", "wwww"])
def test_a_header_need_not_be_padded_and_may_have_metadata(name):
    values = torch.tensor([1.5, -2]).numpy().tobytes()
    tensor = views_of(forged({"__metadata__": {"a": "b"}, name: entry()}, values))[name]
    assert tensor.tolist() == [1.5, -2] and tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize("block", [1, 5, 1000])
def test_the_size_of_a_block_changes_no_value_and_no_verdict(monkeypatch, block):
    monkeypatch.setattr(layouts, "BLOCK", block)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    layout, old = UpdateLayout.of(model), weights_of(model)
    new = {name: t + torch.arange(t.numel()).view(t.shape) for name, t in old.items()}
    whole = torch.cat([(new[e.name].double() - old[e.name]).view(-1) for e in layout.entries])
    delta = checked_delta(new, old, layout, UpdateBounds(100, 11.001))
    assert torch.equal(torch.cat([delta[b] for b in layouts.blocks(0, layout.size)]), whole)
    assert checksum(layout.add(old, whole)) == checksum(new)
    with pytest.raises(BadReplyError, match=r"0.weight changed by more than 10.9"):
        checked_delta(new, old, layout, UpdateBounds(100, 10.9))
    new["1.running_var"][2] = torch.nan
    with pytest.raises(BadReplyError, match="running_var is not finite"):
        checked_delta(new, old, layout, UpdateBounds(100, 100))


def test_drift_stays_right_when_its_sums_outgrow_32_bits():
    drift, other = PartialSum(), PartialSum()
    for each, value in (drift, 60.0), (drift, 63.0), (other, 61.0), (other, 62.0):
        add_to_drift(each, torch.tensor([value], dtype=torch.float64), 1)
    drift.add(other)
    assert client_drift(drift) == pytest.approx(((9 + 1 + 4 + 4 + 1 + 1) / 6) ** 0.5)
