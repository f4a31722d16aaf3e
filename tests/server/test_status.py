"""What the server tells a site about the other sites."""

import pytest

from fedloom.client.transport.channel import fetch_snapshot
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.invite import Invite
from fedloom.common.operator_key import create_operator_key, is_operator_proof, operator_proof
from fedloom.common.settings import AccessSettings, ServerAddressSettings
from fedloom.server.transport.authentication import InviteFile
from support.federation import Federation, until


async def seen(invite, state_dir):
    """Return the name and size of each client in the status, and whether it is a site's status."""
    target = ServerAddressSettings(invite=invite.to_text())
    snapshot = await fetch_snapshot(target, AccessSettings(), state_dir)
    assert all(client.name or not client.pid for client in snapshot.clients)
    return [(client.name, client.samples) for client in snapshot.clients], snapshot.anonymous


async def until_ready(federation, number):
    await until(lambda: len(federation.run.client_manager.coordinator.ready) == number)


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_only_the_owner_of_the_state_folder_sees_names_and_sizes(tmp_path, host):
    own, other = tmp_path / "state", tmp_path / "other"
    create_operator_key(other)
    async with Federation(tmp_path / "run", host=host, state_dir=own) as federation:
        await federation.clients(1, name="north")
        await until_ready(federation, 1)
        assert await seen(federation.invite, own) == ([("north", 20)], False)
        for state_dir in other, tmp_path / "absent":
            assert await seen(federation.invite, state_dir) == ([("", 0)], True)


async def test_a_named_invite_shows_its_own_site_alone(tmp_path):
    own = tmp_path / "state"
    async with Federation(tmp_path / "run", named_only=True, state_dir=own) as federation:
        shared = federation.invite
        for name in "north", "south":
            invite = Invite(shared.address, InviteFile(own).add(name, shared.code.fingerprint))
            await federation.clients(1, invite=invite.to_text())
        await until_ready(federation, 2)
        assert await seen(invite, own) == ([("", 0), ("south", 30)], True)
        assert await seen(shared, own) == ([("north", 20), ("south", 30)], False)
        with pytest.raises(InputError, match="refused the invite's token"):
            await seen(shared, tmp_path / "absent")


def test_a_proof_that_another_server_has_received_is_of_no_use(tmp_path):
    create_operator_key(tmp_path)
    own, other = Invite.parse("127.0.0.1:5001"), Invite.parse("127.0.0.1:5002")
    assert is_operator_proof(operator_proof(tmp_path, own), tmp_path, own)
    assert not is_operator_proof(operator_proof(tmp_path, other), tmp_path, own)
    assert not is_operator_proof("", tmp_path / "absent", own)


async def test_neither_a_notice_nor_the_servers_error_names_another_site(tmp_path):
    settings = {"secure_aggregation": True, "rounds": 2, "wait_timeout": 3}
    async with Federation(tmp_path / "run", (20,) * 5, **settings) as federation:
        federation.deaths = dict.fromkeys(range(3), "unmask")
        await federation.clients(5, name="hidden")
        await until(lambda: federation.texts("abort"))
        federation.said.clear()
        await federation.clients(2, name="visible")
        with pytest.raises(FedloomError, match=r"\(hidden\) to return"):
            await federation.finish()
        await until(lambda: any("stopped with an error" in line for line in federation.said))
    notices = [line for line in federation.said if "to return" in line]
    assert notices and not any("hidden" in line for line in notices)
