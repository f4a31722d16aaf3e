"""Secure aggregation: the same sum, whoever dies, and nothing but the sum."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedloom.client.privacy.secure_aggregation import SecureAggregationClient
from fedloom.common.errors import BadReplyError, FedloomError
from fedloom.common.messages import KeyRequest, Masking, ShareRequest, UnmaskRequest
from fedloom.common.privacy import masks
from fedloom.common.updates.weights import weights_of
from fedloom.proto import federation_pb2 as pb
from fedloom.server.coordination.sampling import sample
from fedloom.server.coordination.schedule import TooFewUpdates
from support import events, hashes, metrics
from support.federation import REGRESSION, WIDE, Federation, federate, flat, kind_of, until

SIZES = 11, 200, 35, 4000, 60, 7, 90
SECURE = {"secure_aggregation": True}
START = weights_of(REGRESSION.initial_model(42))


def plain_fedavg(shards):
    """One full-batch step on each shard, and the mean of the results, in float64."""
    start, total = flat(START), 0  # the bias, then the weights
    for shard in shards:
        inputs = torch.cat([torch.ones(len(shard), 1), shard.inputs], 1).double()
        gradient = 2 * inputs.T @ (inputs @ start - shard.targets.view(-1)) / len(shard)
        total += len(shard) * (start - 0.01 * gradient)
    return total / sum(map(len, shards))


@pytest.mark.parametrize(
    "deaths",
    [
        {},
        {1: "keys"},
        {1: "shares"},
        {3: "train"},
        {3: "unmask"},
        {0: "keys", 2: "train", 6: "unmask"},
    ],
    ids=str,
)
async def test_it_equals_plain_fedavg_whenever_a_client_dies(tmp_path, deaths):
    async with Federation(tmp_path, SIZES, batch_size=4000, **SECURE) as federation:
        federation.deaths = dict(deaths)
        await federation.clients(len(SIZES))
        checkpoint = await federation.finish()
    assert not federation.deaths and not federation.texts("retry")
    counted = [s for i, s in enumerate(federation.shards) if deaths.get(i, "unmask") == "unmask"]
    assert (flat(checkpoint.state.weights) - plain_fedavg(counted)).abs().max() < 1e-6
    row = checkpoint.metrics[1]
    assert (row["participants"], row["dropped"]) == (len(counted), len(SIZES) - len(counted))


async def test_what_the_server_receives_is_uniform_and_never_repeats(tmp_path):
    uploads = []
    for name in "ab":
        async with Federation(tmp_path / name, task=WIDE, **SECURE) as federation:
            await federation.clients(3)
            await federation.finish()
        [(reply, payload)] = [(r, p) for shard, _, r, p in federation.sent if p and shard == 0]
        assert reply.result.loss is None
        uploads.append(payload["vector"])
        # Unmasked, all but four of its values would be zero.
        for column in uploads[-1].numpy().view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-8
    assert not (uploads[0] == uploads[1]).any()


@pytest.mark.parametrize(
    "sizes, deaths",
    [
        (SIZES[:3], {0: "keys"}),
        (SIZES[:3], {0: "train"}),  # two are above the threshold, but fewer than three
        (SIZES, dict.fromkeys(range(4), "shares")),
        (SIZES, dict.fromkeys(range(4), "train")),  # three, but below the threshold of four
    ],
)
async def test_too_few_survivors_reveal_nothing_and_fresh_keys_follow(tmp_path, sizes, deaths):
    async with Federation(tmp_path, sizes, wait_for_all=True, **SECURE) as federation:
        federation.deaths = dict(deaths)
        await federation.clients(len(sizes))
        await until(lambda: federation.texts("retry"))
        first = federation.sent[: next(iter(retried(federation)), None)]
        assert not any(kind_of(request) == "unmask" for _, request, *_ in first)
        assert "Nothing is unmasked" in federation.texts("abort")[0]
        for _ in deaths:
            federation.client()
        assert (await federation.finish()).metrics[1]["participants"] >= 3
    keys = [reply.result.mask for _, _, reply, _ in federation.sent if kind_of(reply) == "keys"]
    assert len(set(keys)) == len(keys) > len(sizes)


def retried(federation):
    """The places at which a client answers a second request for keys."""
    seen = set()
    for place, (shard, request, *_) in enumerate(federation.sent):
        if kind_of(request) == "keys":
            if shard in seen:
                yield place
            seen.add(shard)


def unmasked_for(federation):
    """Each set of survivors that some client has helped to unmask, in order."""
    helped = (request for _, request, reply, _ in federation.sent if kind_of(reply) == "revealed")
    return list(dict.fromkeys(tuple(request.work.survivors) for request in helped))


async def test_after_a_forfeit_it_waits_for_the_same_clients_and_then_stops_resumably(tmp_path):
    """With one batch a shard, a sum over fewer would give away the missing clients' updates."""
    settings = SECURE | {"rounds": 2, "batch_size": 4000, "wait_timeout": 3}
    async with Federation(tmp_path, SIZES[:5], **settings) as federation:
        federation.deaths = dict.fromkeys(range(3), "unmask")
        await federation.clients(5)
        await until(lambda: federation.texts("abort"))
        await federation.clients(2)
        [absent] = set(range(5)) - set(
            federation.run.client_manager.coordinator.leases.held.values()
        )
        with pytest.raises(FedloomError, match=rf"for shard {absent} \(\S+\) to return.*to resume"):
            await federation.finish()
    assert "2 clients helped to unmask, and it takes 3" in federation.texts("abort")[0]
    assert unmasked_for(federation) == [(0, 1, 2, 3, 4)]
    assert events(tmp_path, "waiting")[-1]["shards"] == [absent]
    schedule = federation.run.context.components.schedule
    assert "Secure aggregation needs all of shard 0" in schedule.advice(federation.run.state.model)

    checkpoint = await federate(tmp_path, sizes=SIZES[:5], **settings | {"wait_timeout": 99})
    assert [row["participants"] for row in checkpoint.metrics] == [0, 0, 5]
    assert checkpoint.metrics[0]["model_sha256"] == checkpoint.metrics[1]["model_sha256"]
    assert (flat(checkpoint.state.weights) - plain_fedavg(federation.shards)).abs().max() < 1e-6


async def test_after_a_forfeit_wholly_other_clients_may_go_on(tmp_path):
    settings = SECURE | {"rounds": 2, "clients_per_round": 3, "join_timeout": 0.5}
    async with Federation(tmp_path, SIZES, wait_for_all=True, **settings) as federation:
        first = sample(range(7), 1, federation.experiment)
        federation.deaths = dict.fromkeys(first[:2], "unmask")
        await federation.clients(7)
        rows = (await federation.finish()).metrics
    forfeited, second = unmasked_for(federation)
    assert list(forfeited) == first and set(second).isdisjoint(first)
    assert [row["participants"] for row in rows] == [0, 0, 3]


@pytest.mark.parametrize("deaths", [{}, {0: "train"}], ids=str)
async def test_after_a_crash_a_model_is_unmasked_only_for_the_same_survivors(tmp_path, deaths):
    async with Federation(tmp_path, SIZES[:4], **SECURE) as federation:
        save = federation.run.folder.save

        def crash_at_the_end(checkpoint):
            if checkpoint.state.round:
                raise FedloomError("crash")
            save(checkpoint)

        federation.run.folder.save = crash_at_the_end
        await federation.clients(4)
        with pytest.raises(FedloomError):
            await federation.finish()
    async with Federation(tmp_path, SIZES[:4], **SECURE) as federation:
        federation.deaths = dict(deaths)
        await federation.clients(4)
        if deaths:
            await until(lambda: any("shard 0" in text for text in federation.texts("waiting")))
            assert not unmasked_for(federation)
            federation.client()
        assert (await federation.finish()).metrics[1]["participants"] == 4
    assert unmasked_for(federation) == [(0, 1, 2, 3)]


async def test_a_client_checks_its_own_update(tmp_path):
    federation = Federation(tmp_path, SIZES[:4], batch_size=4000, **SECURE)
    federation.shards[1].targets[0] = math.nan
    async with federation:
        await federation.clients(4)
        weights = (await federation.finish()).state.weights
    assert "is not finite" in federation.texts("refusal")[0]
    healthy = [federation.shards[index] for index in (0, 2, 3)]
    assert (flat(weights) - plain_fedavg(healthy)).abs().max() < 1e-6


async def test_a_round_that_keeps_failing_names_the_real_fault(tmp_path):
    with pytest.raises(TooFewUpdates, match=r"beyond max_weight.*probably diverged") as diverged:
        await federate(tmp_path / "diverged", max_weight=1e-3, **SECURE)
    assert diverged.value.has_diverged

    async with Federation(tmp_path / "raised", **SECURE) as federation:
        federation.shards[1].before_batch = lambda: 1 / 0
        await federation.clients(3)
        with pytest.raises(TooFewUpdates, match="training raised ZeroDivisionError") as raised:
            await federation.finish()
    assert not raised.value.has_diverged and "diverged" not in str(raised.value)


async def test_a_useless_key_costs_only_its_sender(tmp_path):
    async with Federation(tmp_path, SIZES[:4], **SECURE) as federation:
        await federation.clients(3)
        async with federation.scripted() as client:
            keys = pb.PublicKeys(mask=bytes(32), seal=bytes(32))
            exchange = (await client.next("request")).exchange
            await client.send(reply=pb.Reply(exchange=exchange, keys=keys))
            assert (await federation.finish()).metrics[1]["participants"] == 3


async def test_masks_that_do_not_cancel_leave_the_model_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "combine_shares", lambda shares, holders: bytes(16))
    rows = (await federate(tmp_path, **SECURE)).metrics
    assert rows[1]["model_sha256"] == rows[0]["model_sha256"]


async def test_it_carries_local_noise(tmp_path):
    noisy = {"dp": "local", "dp_noise_multiplier": 3, "task": WIDE}
    checkpoint = await federate(tmp_path, **SECURE, **noisy)
    assert checkpoint.state.weights["idle"].std() == pytest.approx(3 / math.sqrt(3), rel=0.03)


def up_to_unmasking(maskers, number, model):
    asked = KeyRequest(round=number)
    keys = {shard: masker.create_keys(asked, shard) for shard, masker in enumerate(maskers)}
    shares = [masker.share_secrets(ShareRequest(round=number, keys=keys)) for masker in maskers]
    for shard, masker in enumerate(maskers):
        masking = Masking(number, {sender: s.sealed[shard] for sender, s in enumerate(shares)})
        masker.mask(masking, torch.zeros(5, dtype=torch.int64), model)
    return masking


def test_a_client_helps_to_unmask_one_set_of_survivors_from_one_model():
    def reveal(shard, number, survivors):
        return maskers[shard].reveal_shares(UnmaskRequest(round=number, survivors=survivors))

    maskers = [SecureAggregationClient() for _ in range(5)]
    masking = up_to_unmasking(maskers, 1, "a")
    with pytest.raises(BadReplyError, match="done this one"):
        maskers[4].mask(masking, torch.zeros(5, dtype=torch.int64), "a")
    with pytest.raises(BadReplyError, match="too few"):
        reveal(1, 1, [0, 1, 1])
    assert len(reveal(0, 1, range(5)).shares) == 5
    with pytest.raises(BadReplyError, match="missed a stage"):  # It would be the other share of 4.
        reveal(0, 1, range(4))
    for number in 1, 2:
        up_to_unmasking(maskers, number, "a")
        with pytest.raises(BadReplyError, match="other survivors"):
            reveal(0, number, range(4))
    up_to_unmasking(maskers, 3, "b")
    assert len(reveal(0, 3, range(4)).shares) == 5


def test_run_and_simulate_give_the_bits_of_a_plain_run(fedloom, tmp_path):
    flags = "--dataset digits --clients 4 --fraction 1 --rounds 2 --norm-layer batch"
    flags += " --strategy scaffold"
    commands = {"plain": "simulate", "run": "run --secure-aggregation"}
    commands["simulate"] = "simulate --secure-aggregation"
    for process in [fedloom.start(f"{c} {flags} --out {out}") for out, c in commands.items()]:
        process.wait()
    assert hashes(tmp_path / "plain") == hashes(tmp_path / "run") == hashes(tmp_path / "simulate")
    plain, masked = (metrics(tmp_path / name)[2] for name in ("plain", "run"))
    assert float(masked["train_loss"]) == pytest.approx(float(plain["train_loss"]), abs=1e-6)
    assert "client_drift" not in masked
