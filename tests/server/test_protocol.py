"""Clients that misbehave, hang or fall behind, over real gRPC."""

import asyncio
import dataclasses
import json
import threading
import time

import pytest
import torch

from fedloom.client import model
from fedloom.common import messages, wire
from fedloom.common.errors import FedloomError
from fedloom.common.settings import Experiment
from fedloom.common.updates.weights import encode
from fedloom.proto import federation_pb2 as pb
from support import events
from support.federation import Federation, federate, until


def changed(**tensors):
    return lambda client, weights: client.upload(weights | tensors)


BAD_UPDATES = {
    "tensor bias is not finite": changed(bias=torch.tensor([float("nan")])),
    "tensor weight is not finite": changed(weight=torch.tensor([[0, 0, -float("inf")]])),
    "tensor bias has a weight beyond max_weight (10000)": changed(bias=torch.tensor([-1.1e4])),
    "tensor weight is torch.float32 [3, 1], not": changed(weight=torch.zeros(3, 1)),
    "tensor bias is torch.float16 [1], not": changed(bias=torch.zeros(1).half()),
    "tensor ?[2J is not in the model": changed(**{"\x1b[2J": torch.zeros(1)}),
    "tensor weight is missing": lambda c, w: c.upload({"bias": w["bias"]}),
    "not valid safetensors": lambda c, w: c.upload(encode(w)[:-3]),
    "it is cut short, at 100 of 150": lambda c, w: c.upload(bytes(100), size=150),
    "it runs over": lambda c, w: c.upload(bytes(200), size=150),
    "it has 1,000,000,000,000 bytes": lambda c, w: c.offer(10**12),
    "it has 0 bytes": lambda c, w: c.offer(0),
    "claims 5,000 samples, and its shard has 50": lambda c, w: c.offer(100, samples=5000),
    "its loss is not finite": lambda c, w: c.upload(w, loss=float("nan")),
}


@pytest.mark.parametrize("cause", BAD_UPDATES)
async def test_a_bad_update_alone_is_refused_and_leaves_no_trace(tmp_path, cause):
    async with Federation(tmp_path / "with") as federation:
        await federation.clients(2)
        async with federation.scripted() as odd:
            await BAD_UPDATES[cause](odd, await odd.request())
            assert cause in (await odd.next("cancel")).reason
            row = (await federation.finish()).metrics[-1]
    [refusal] = events(tmp_path / "with", "refusal")
    assert (refusal["client"], refusal["shard"], refusal["round"]) == ("odd", 2, 1)
    assert cause in refusal["cause"]
    without = await federate(tmp_path / "without", sizes=(20, 30))
    assert (row["dropped"], row["model_sha256"]) == (1, without.metrics[-1]["model_sha256"])


async def test_a_doubled_update_counts_once_and_a_late_one_not_at_all(tmp_path):
    async with (
        Federation(tmp_path, sizes=(20, 30), rounds=2) as federation,
        federation.scripted() as eager,
        federation.scripted() as other,
    ):
        weights, _ = await eager.request(), await other.request()
        first = eager.asked
        await eager.upload(weights)
        await eager.offer(100)
        await until(lambda: federation.texts("refusal"))
        await other.upload(weights)

        await eager.request(), await other.request()
        second, eager.asked = eager.asked, first
        await eager.offer(100)
        eager.asked = second
        await eager.upload(weights), await other.upload(weights)
        checkpoint = await federation.finish()
    assert [row["samples"] for row in checkpoint.metrics] == [0, 50, 50]
    assert [e["cause"] for e in events(tmp_path, "refusal")] == [
        "it is doubled or unasked",
        "it is late",
    ]
    assert second.last_counted == first.exchange != second.exchange


async def test_three_tries_lost_to_refusals_stop_the_run_and_it_can_resume(tmp_path):
    with pytest.raises(FedloomError, match=r"failed 3 times.*diverged\. Try a lower --lr\.$"):
        await federate(tmp_path, max_weight=1e-3)
    assert (len(events(tmp_path, "retry")), len(events(tmp_path, "refusal"))) == (2, 9)
    assert (await federate(tmp_path)).state.round == 1


async def test_a_retry_prefers_clients_that_were_not_refused(tmp_path):
    async with Federation(tmp_path, fraction=0.1, rounds=6) as federation:
        federation.shards[0].targets *= float("nan")
        await federation.clients(3)
        assert (await federation.finish()).state.round == 6
    assert federation.texts("retry")


async def test_a_client_that_loads_other_weights_than_were_sent_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "load_weights", lambda model, weights: None)
    with pytest.raises(FedloomError, match=r"Round 2 failed 3 times\. The last attempt got 0"):
        await federate(tmp_path, rounds=2)
    assert "do not match the server's checksum" in events(tmp_path, "refusal")[0]["cause"]


async def test_an_error_in_training_is_reported_without_its_text(tmp_path):
    def fail():
        raise ValueError("patient 17 has no label")

    async with Federation(tmp_path) as federation:
        federation.shards[1].before_batch = fail
        await federation.clients(3)
        await federation.finish()
    assert "training raised ValueError" in federation.texts("refusal")[0]
    assert "patient" not in (tmp_path / "events.jsonl").read_text()
    assert any("patient 17" in line for line in federation.said)


async def test_a_slow_client_counts_and_a_hung_one_is_dropped_until_it_recovers(tmp_path):
    release = threading.Event()
    async with Federation(tmp_path, rounds=2, batch_size=1, stall_timeout=2) as federation:
        federation.shards[0].before_batch = lambda: time.sleep(0 if release.is_set() else 0.2)
        federation.shards[1].before_batch = lambda: release.wait(60)
        await federation.clients(3)
        await until(lambda: federation.run.checkpoint.state.round == 1)
        assert 1 not in federation.run.client_manager.coordinator.ready
        release.set()
        checkpoint = await federation.finish()
    assert checkpoint.metrics[1]["samples"] == 20 + 50
    assert "shard 1) left: no progress for 2 s while training" in federation.texts("leave")[0]


async def test_a_client_drops_work_on_a_round_that_has_closed(tmp_path):
    batches = []
    async with Federation(
        tmp_path, sizes=(5, 5, 3000), rounds=2, batch_size=1, round_timeout=3
    ) as federation:
        slow = federation.shards[2]
        slow.before_batch = lambda: (batches.append(1), time.sleep(0.1))
        await federation.clients(3)
        await until(lambda: any("late (round_timeout" in line for line in federation.said))
        # Round 1 would keep it busy for five minutes, so it starts round 2 only if it dropped that.
        slow.batches = lambda size, device, rng: iter([(slow.inputs, slow.targets)])
        checkpoint = await federation.finish()
    assert checkpoint.metrics[1]["participants"] == 2
    stopped = len(batches)
    await asyncio.sleep(0.5)
    assert len(batches) <= stopped + 1 < 100


async def test_a_latecomer_joins_the_next_round_and_the_gap_is_explained(tmp_path):
    async with Federation(tmp_path, rounds=2, join_timeout=1) as federation:
        await federation.clients(1)
        await until(lambda: any("1 of 3 connected" in line for line in federation.said))
        async with federation.scripted() as held:
            weights = await held.request()
            await federation.clients(1)
            await until(lambda: len(federation.run.client_manager.coordinator.ready) == 3)
            await held.upload(weights)
            await held.upload(await held.request())
            checkpoint = await federation.finish()
    assert [row["participants"] for row in checkpoint.metrics] == [0, 2, 3]
    assert any("1 of 3 connected" in text for text in federation.texts("waiting"))
    [coverage] = federation.texts("coverage")
    assert "2 of 3 shards, 50% of the data" in coverage and "--clients 2" in coverage


async def test_a_client_on_standby_says_so_and_takes_over_from_a_dead_one(tmp_path):
    async with Federation(tmp_path, sizes=(20, 30)) as federation:
        await federation.clients(1)
        async with federation.scripted() as dies:
            await dies.request()
            spare = federation.client()
            await until(lambda: any("Standing by" in line for line in federation.said))
        assert (await federation.finish()).metrics[-1]["samples"] == 50
        await spare
    assert len(federation.texts("retry")) == 1


async def test_a_ready_with_another_sample_count_is_refused(tmp_path):
    async with Federation(tmp_path) as federation, federation.scripted(ready=False) as odd:
        await odd.next("welcome")
        await odd.send(ready=federation.ready(21))
        assert (await odd.next("goodbye")).cause == pb.Goodbye.DATA


async def test_a_ready_that_names_no_tensors_is_refused(tmp_path):
    async with Federation(tmp_path) as federation, federation.scripted(ready=False) as odd:
        await odd.next("welcome")
        await odd.send(ready=pb.Ready(samples=20, partition_hash="hash"))
        goodbye = await odd.next("goodbye")
    assert goodbye.cause == pb.Goodbye.MODEL and "tensor weight is missing" in goodbye.reason


@pytest.mark.parametrize("protocol", [1, wire.PROTOCOL_VERSION + 1])
async def test_a_client_with_another_protocol_is_turned_away_in_one_line(tmp_path, protocol):
    hello = {"protocol_version": protocol, "version": "9.9"}
    async with Federation(tmp_path) as federation, federation.scripted(False, **hello) as other:
        goodbye = await other.next("goodbye")
    assert goodbye.cause == pb.Goodbye.PROTOCOL
    assert goodbye.reason == (
        f"The server runs fedloom {wire.VERSION} (protocol {wire.PROTOCOL_VERSION}) and the client "
        f"runs fedloom 9.9 (protocol {protocol}). Install the same version of fedloom on both."
    )
    assert events(tmp_path, "rejection")[0]["cause"] == goodbye.reason


async def test_a_bug_in_a_handler_is_logged_and_named_to_the_client(tmp_path):
    async with Federation(tmp_path, sizes=(20,)) as federation:
        register, federation.run.sample_counts.register = (
            federation.run.sample_counts.register,
            {}.__getitem__,
        )
        with pytest.raises(FedloomError, match=r"bug of its own: TypeError at stream.py:\d+"):
            await federation.client()
        federation.run.sample_counts.register = register
        await federation.clients(1)
        await federation.finish()
    [bug] = events(tmp_path, "bug")
    assert bug["error"] == "TypeError" and "in _on_ready" in bug["traceback"]


def test_every_setting_that_a_client_needs_crosses_the_wire():
    experiment = Experiment.from_values(
        {"dataset": "mnist", "alpha": 0.1, "momentum": 0, "seed": 2**62}
    )
    sent = wire.to_proto(messages.Welcome(settings=messages.encode_settings(experiment)))
    welcome = wire.from_proto(messages.Welcome, pb.Welcome.FromString(sent.SerializeToString()))
    assert welcome.experiment == experiment
    groups = {field.name for field in dataclasses.fields(experiment)}
    assert groups - {"schedule", "baseline", "files", "aggregation"} == set(messages.SHARED_GROUPS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teleport": True}, "uses teleport"),
        ({"init": "weights.pt"}, "uses init"),
        ({"model": "os:getcwd"}, "uses model = 'os:getcwd'"),
        ({"dataset": "/home"}, "uses dataset = '/home'"),
        ({"dataset": ["mnist"]}, "uses dataset"),
        ({"lr": "fast"}, "uses lr = 'fast'"),
        (7, "not valid"),
    ],
)
def test_a_client_leaves_an_experiment_that_it_does_not_understand(settings, message):
    with pytest.raises(FedloomError, match=message):
        messages.decode_settings(json.dumps(settings))


def test_each_message_has_the_fields_and_the_defaults_of_its_protobuf_form():
    kinds = [kind for kind in vars(messages).values() if dataclasses.is_dataclass(kind)]
    kinds = [kind for kind in kinds if hasattr(pb, kind.__name__)]
    assert len(kinds) > 25
    for kind in kinds:
        proto = getattr(pb, kind.__name__)
        names = {field.name for field in dataclasses.fields(kind)} - {"model"}
        assert names <= {*proto.DESCRIPTOR.fields_by_name, *proto.DESCRIPTOR.oneofs_by_name}
        assert wire.from_proto(kind, wire.to_proto(kind())) == kind()
        for field in dataclasses.fields(kind):
            if isinstance(field.default, int | float | bytes):
                assert field.default == getattr(proto(), field.name)
