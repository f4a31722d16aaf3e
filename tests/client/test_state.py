"""What a client keeps on its own disk, and how it finds that again after a restart."""

import asyncio
import os

import pytest

from fedloom.client.state import StateDir, StateStore
from fedloom.common.messages import Request, TrainRequest, run_tag
from fedloom.common.settings import ClientFiles
from support import hashes
from support.federation import Federation, federate, until


def request(number, exchange, counted=""):
    return Request(TrainRequest(number), exchange, last_counted=counted)


def test_a_new_process_goes_on_from_whichever_state_has_counted(tmp_path):
    def store(key=7):
        return StateStore(tmp_path / "clients", "run", 0, key)

    store().save(request(1, "a"), b"first")
    store().save(request(2, "b", "a"), b"a try")
    store().save(request(2, "c", "a"), b"another try")
    recalled = [store().load(request(3, "d", counted)) for counted in ("", "a", "b", "c", "x")]
    assert recalled == [b"", b"first", b"a try", b"another try", None]
    assert store(key=8).load(request(3, "d", "b")) is None

    store().save(request(3, "d", "b"), b"third")
    files = sorted(store().folder.iterdir())
    assert [file.read_bytes() for file in files] == [b"a try", b"third"]
    files[1].write_bytes(b"thirt")
    assert store().load(request(4, "e", "d")) is None


def test_a_state_dir_claims_the_shards_that_no_live_client_holds_the_latest_first(tmp_path):
    def state_dir(data=None):
        return StateDir(tmp_path, ClientFiles(local_data=data))

    def claimed(state_dir):
        return [(claim.run, claim.shard) for claim in state_dir.claims()]

    dirs = [state_dir() for _ in range(3)]
    for shard, each in enumerate(dirs):
        each.lock_shard(folder := StateStore(each.root, "run", shard, 0).folder)
        os.utime(folder, (shard, shard))
    assert claimed(state_dir()) == []
    dirs[0].close(), dirs[2].close()
    assert claimed(state_dir()) == [(run_tag("run"), 2), (run_tag("run"), 0)]
    assert claimed(state_dir(tmp_path / "private")) == []
    assert dirs[0].site_id("run", 1) == dirs[1].site_id("run", 1) != dirs[1].site_id("other", 1)


@pytest.mark.parametrize("settings", [{"strategy": "scaffold"}, {"compress": "topk"}], ids=str)
async def test_killed_clients_return_to_their_shards_and_change_no_bit(tmp_path, settings):
    settings |= {"rounds": 8, "min_clients": 3, "batch_size": 8}
    await federate(tmp_path / "whole", **settings)
    await federate(tmp_path / "broken", **settings | {"rounds": 3})
    async with Federation(tmp_path / "broken", **settings) as federation:
        federation.deaths = {0: "train", 2: "train"}
        await federation.clients(3)
        await until(lambda: len(federation.texts("leave")) == 2)
        federation.client(), federation.client()
        await federation.finish()
    assert federation.texts("retry") and not federation.texts("lost_state")
    assert hashes(tmp_path / "broken") == hashes(tmp_path / "whole")
    assert len(list(federation.state_dir.rglob("*.safetensors"))) == 2 * 3


async def test_without_a_disk_a_client_warns_once_and_trains_to_the_same_bits(tmp_path):
    settings = {"strategy": "scaffold", "rounds": 3, "batch_size": 8}
    (tmp_path / "file").touch()
    async with Federation(tmp_path / "diskless", **settings) as federation:
        clients = await federation.clients(3, state_dir=tmp_path / "file")
        await federation.finish()
        await asyncio.gather(*clients)
    await federate(tmp_path / "usual", **settings)
    assert sum("keeps its state in memory" in line for line in federation.said) == 3
    assert hashes(tmp_path / "diskless") == hashes(tmp_path / "usual")


@pytest.mark.parametrize("settings", [{}, {"dp": "central", "dp_noise_multiplier": 1}], ids=str)
async def test_a_method_without_state_stores_none_on_either_side(tmp_path, settings):
    async with Federation(tmp_path, rounds=2, **settings) as federation:
        await federation.clients(3)
        assert (await federation.finish()).state.counted == {}
    assert not list(federation.state_dir.rglob("*.safetensors"))
