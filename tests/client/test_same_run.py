"""A client takes part in the run that it first met, and in another only with --stay."""

import asyncio

import pytest

from fedloom.client.transport.connection import SameRunGuard
from fedloom.common.errors import FedloomError
from fedloom.common.settings import PrivacySettings
from support import free_port
from support.federation import Federation, until


@pytest.mark.parametrize("stay", [False, True])
async def test_a_client_of_a_private_run_meets_a_plain_one_on_the_same_port(tmp_path, stay):
    port, noisy = free_port(), {"dp": "local", "dp_noise_multiplier": 1e-3, "rounds": 10**6}
    async with Federation(tmp_path / "a", (20,), port=port, **noisy) as first:
        [client] = await first.clients(1, stay=stay)
        await until(lambda: first.sent)
        first.server.cancel()
        await asyncio.wait([first.server])
        async with Federation(tmp_path / "b", (20,), port=port) as second:
            if stay:
                assert (await second.finish()).state.round == 1
                return
            with pytest.raises(FedloomError, match=r"now has another run.*--stay"):
                await asyncio.wait_for(client, 60)
    assert all(request.work.noise_multiplier for _, request, *_ in first.sent)
    assert second.run.checkpoint.state.round == 0


def test_the_same_id_with_less_privacy_is_another_run():
    guard = SameRunGuard(allows_new_runs=False)
    for privacy in None, PrivacySettings(dp="local"), None, PrivacySettings(dp="local"):
        guard.check("run", privacy)
    guard.check("")  # a Notice that names no run
    with pytest.raises(FedloomError):
        guard.check("run", PrivacySettings())
