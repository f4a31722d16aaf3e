"""A site goes on in a run, or gets its model, only with the data and code that it trained with."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import torch
from torch import nn

import fedloom
from fedloom.common.messages import run_tag, ticket_proof
from fedloom.proto import federation_pb2 as pb
from fedloom.server.storage.checkpoint import load_checkpoint
from fedloom.server.storage.run_folder import RunFolder
from fedloom.server.storage.ticket import RunTicket
from fedloom.server.transport.listener import serve
from support import events, free_port, own
from support.federation import Federation
from support.tables import patients, save

QUIET = {"verbose": False, "device": "cpu"}
SERVER = {"clients": 1, "rounds": 1, "dashboard": False, "report": False, **QUIET}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Deployment:
    """One server's command, and the command of the sites that join it."""

    def __init__(self, tmp_path, **settings):
        self.tmp_path = tmp_path
        self.port = free_port()
        self.settings = SERVER | {"port": self.port, "out": tmp_path / "run"} | settings

    def serve(self, **settings):
        return fedloom.serve(**self.settings | settings)

    def join(self, machine="ours", **settings):
        state = {"state_dir": self.tmp_path / machine, "reconnect_timeout": 20}
        return fedloom.join(f"127.0.0.1:{self.port}", **QUIET, **state, **settings)


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def same_weights(one, other):
    pairs = zip(one.model.parameters(), other.model.parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "privacy",
    [{}, *({"dp": kind, "dp_noise_multiplier": 0.01} for kind in ("central", "local", "record"))],
    ids=str,
)
def test_a_finished_run_gives_its_model_only_to_a_site_that_took_part(tmp_path, threads, privacy):
    ours, theirs, _ = own.sites()
    deployment = Deployment(tmp_path, model=own.net, test=own.DATA, fraction=1, **privacy)
    server = threads.submit(deployment.serve, linger=5)
    first = deployment.join(model=own.net, data=ours)
    for machine, data in ("theirs", theirs), ("ours", theirs), ("theirs", ours):
        with pytest.raises(fedloom.InputError, match="did not take part"):
            deployment.join(machine, model=own.net, data=data, out=tmp_path / "refused")
    assert not (tmp_path / "refused/model.safetensors").exists()
    assert same_weights(deployment.join(model=own.net, data=ours), first)
    server.result()

    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").glob("*.*"))
    [membership] = (tmp_path / "ours/joined").glob("*/*.json")
    digest = membership.read_text().split('"training data": "')[1][:32]
    assert digest.encode() not in stored
    assert bool(events(tmp_path / "run", "rejection")) == (privacy.get("dp") != "central")


async def messages_after_the_run(federation, **hello):
    """Return the kinds of the messages that a finished run sends to a client, and the last one."""
    async with federation.scripted(ready=False, wants_model=True, **hello) as script:
        messages = [await script.call.read()]
        while not messages[-1].HasField("finished"):
            messages.append(await script.call.read())
    return {message.WhichOneof("kind") for message in messages}, messages[-1].finished


@pytest.fixture
def lingering(monkeypatch):
    """Keep the servers of `Federation` open after their runs."""
    monkeypatch.setattr("support.federation.serve", partial(serve, linger=60))


@pytest.mark.parametrize(
    "privacy", [{"secure_aggregation": True}, {"dp": "central", "dp_noise_multiplier": 1}], ids=str
)
async def test_without_the_ticket_no_model_and_no_score_is_sent(tmp_path, lingering, privacy):
    async with Federation(tmp_path / "run", **privacy) as federation:
        await asyncio.gather(*await federation.clients(3))
        checkpoint = federation.run.checkpoint
        secret = RunTicket.of(checkpoint).secret
        claims = [pb.ShardClaim(run=run_tag(checkpoint.run), shard=0)]
        for proof in ticket_proof(secret, b"another server"), ticket_proof(b"another run", b""):
            kinds, last = await messages_after_the_run(federation, proofs=[proof], claims=claims)
            assert (kinds, last.is_refused, last.result) == ({"finished"}, True, "")
        kinds, last = await messages_after_the_run(federation, proofs=[ticket_proof(secret, b"")])
        assert "final_model" in kinds and last.result.startswith("Finished")


@pytest.mark.slow
def test_a_site_of_a_run_without_tickets_is_known_by_its_claim(tmp_path, threads):
    ours, theirs, _ = own.sites()
    deployment = Deployment(tmp_path, model=own.net, test=own.DATA, linger=0)
    server = threads.submit(deployment.serve)
    first = deployment.join(model=own.net, data=ours)
    server.result()
    shutil.rmtree(tmp_path / "ours/joined")
    with closing(RunFolder(tmp_path / "run")) as folder:
        checkpoint = load_checkpoint(folder.path)
        del checkpoint.notes["ticket"], checkpoint.notes["fingerprint"]
        folder.save(checkpoint)

    threads.submit(deployment.serve, linger=4)
    assert same_weights(deployment.join(model=own.net, data=ours), first)
    with pytest.raises(fedloom.InputError, match="did not take part"):
        deployment.join(model=own.net, data=theirs)


@pytest.mark.slow
def test_a_site_goes_on_with_a_sorted_and_moved_table_but_not_with_an_edited_one(tmp_path, threads):
    rows = patients(90, 0)
    table = save(tmp_path / "site.csv", rows)
    deployment = Deployment(tmp_path, target="ill", strategy="scaffold", linger=0)
    server = threads.submit(deployment.serve)
    deployment.join(local_data=table)
    server.result()

    server = threads.submit(deployment.serve, rounds=2, linger=4)
    save(table, rows | {"age": [19, *rows["age"][1:]]})
    with pytest.raises(fedloom.InputError, match=r"site.csv has changed since this site took part"):
        deployment.join(local_data=table)
    moved = shutil.move(table, tmp_path / "moved.csv")
    with pytest.raises(fedloom.InputError, match=r"moved.csv has changed"):
        deployment.join(local_data=moved)

    save(moved, {name: values[::-1] for name, values in rows.items()}, lineterminator="\n")
    extended = deployment.join(local_data=moved, out=tmp_path / "results")
    assert [row["round"] for row in extended.history][-2:] == [1, 2]  # Its scores were found.
    kept = (tmp_path / "results/model.safetensors").read_bytes()
    assert same_weights(deployment.join(local_data=moved), extended)

    save(moved, patients(100, 0))
    with pytest.raises(fedloom.InputError, match=r"gets no model, as .*moved.csv has changed"):
        deployment.join(local_data=moved, out=tmp_path / "results")
    assert (tmp_path / "results/model.safetensors").read_bytes() == kept
    server.result()


@pytest.mark.slow
def test_a_site_that_comes_back_with_other_code_or_items_is_left_out(tmp_path, threads):
    ours, other, _ = own.sites()
    deployment = Deployment(tmp_path, model=own.net, test=own.DATA, linger=0)
    server = threads.submit(deployment.serve)
    deployment.join(model=own.net, data=ours)
    server.result()

    server = threads.submit(deployment.serve, rounds=2)
    with pytest.raises(fedloom.InputError, match="the argument loss has changed"):
        deployment.join(model=own.net, data=ours, loss=nn.CrossEntropyLoss(label_smoothing=0.5))
    with pytest.raises(fedloom.InputError, match="the data has changed"):
        deployment.join(model=own.net, data=other)
    assert load_checkpoint(tmp_path / "run").state.round == 1
    deployment.join(model=own.net, data=ours)
    assert len(server.result().history) == 3
