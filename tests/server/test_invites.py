"""An invite for each site, and a site's own terms."""

import asyncio
import dataclasses

import pytest

from fedloom.client.privacy.terms import check_request
from fedloom.common import wire
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.invite import Invite
from fedloom.common.messages import Request
from fedloom.common.settings import PrivacyTerms
from fedloom.proto import federation_pb2 as pb
from fedloom.server.transport import service
from fedloom.server.transport.authentication import InviteFile
from fedloom.server.transport.identity import load_identity
from support.federation import Federation, until
from support.views import write_report


@pytest.fixture
def invites(tmp_path):
    return InviteFile(tmp_path / "state")


@pytest.fixture
def secure(tmp_path):
    def secure(**settings):
        settings = {"host": "0.0.0.0", "state_dir": tmp_path / "state"} | settings
        return Federation(tmp_path / "run", **settings)

    return secure


def invite(federation, code):
    return Invite(federation.invite.address, code).to_text()


def add(invites, name):
    return invites.add(name, load_identity(invites.path.parent, False).code.fingerprint)


async def test_an_invite_gives_its_name_which_no_other_client_can_take(tmp_path, secure, invites):
    async with secure() as federation:
        code = add(invites, "St <Mary>")
        await federation.clients(1, invite=invite(federation, code), name="whatever")
        await federation.clients(1, name="st <mary>")
        await federation.clients(1, name="guest")
        await federation.finish()
    joins = [event.fields for event in federation.events if event.kind == "join"]
    assert [(facts["client"], facts.get("vouched")) for facts in joins] == [
        ("St <Mary>", True),
        ("st <mary> (not vouched for)", None),
        ("guest", None),
    ]
    assert any("as St <Mary>." in line for line in federation.said)
    assert invites.read().invites[0].last_came
    page = write_report([tmp_path / "run"], tmp_path / "report").read_text()
    assert page.count('St &lt;Mary&gt;<td data-label="name confirmed by an invite">yes') == 1
    assert page.count('"name confirmed by an invite">no') == 2
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not any(s.encode() in path.read_bytes() for s in (code.token.hex(), code.to_text()))


async def test_an_invite_is_good_for_one_seat_at_a_time(secure, invites, monkeypatch):
    monkeypatch.setattr(service, "INVITE_WAIT_SECONDS", 1)
    async with secure() as federation:
        own = invite(federation, add(invites, "north"))
        [first] = await federation.clients(1, invite=own)
        with pytest.raises(FedloomError, match="one at a time"):
            await asyncio.wait_for(federation.client(own), 30)
        assert len(federation.texts("join")) == 1 and not first.done()

        monkeypatch.setattr(service, "INVITE_WAIT_SECONDS", 60)
        federation.client(own)
        await until(lambda: sum("Waiting for it to go" in line for line in federation.said) == 2)
        first.cancel()
        await until(lambda: len(federation.texts("join")) == 2)


async def test_a_revoked_site_is_put_out_and_stays_out(secure, invites):
    north, south = add(invites, "North"), add(invites, "south")
    async with secure(host="127.0.0.1", named_only=True, wait_for_all=True) as federation:
        with pytest.raises(InputError, match="only named invites"):
            await federation.client()
        [revoked] = await federation.clients(1, invite=invite(federation, north))
        [other] = await federation.clients(1, invite=invite(federation, south))
        assert invites.revoke("north") == "North"
        with pytest.raises(FedloomError, match="invite is revoked"):
            await asyncio.wait_for(revoked, 30)
        assert not other.done() and "its invite is revoked" in federation.texts("leave")[0]
    async with secure() as federation:
        again = add(invites, "North")
        with pytest.raises(InputError, match="revoked"):
            await federation.client(invite(federation, north))
        await federation.clients(1, invite=invite(federation, again))


async def test_a_new_certificate_or_a_damaged_file_voids_every_invite(secure, invites):
    old = add(invites, "north")
    async with secure(new_invite=True) as federation:
        forged = dataclasses.replace(old, fingerprint=federation.invite.code.fingerprint)
        with pytest.raises(InputError, match="refused the invite's token"):
            await federation.client(invite(federation, forged))
        [client] = await federation.clients(1, invite=invite(federation, add(invites, "north")))
        invites.path.write_text("{")
        with pytest.raises(FedloomError, match="revoked"):
            await asyncio.wait_for(client, 30)
        assert "is damaged" in federation.texts("warning")[0]
    with pytest.raises(InputError, match="is damaged"):
        async with secure():
            pass


@pytest.mark.parametrize("name", ["", " ", "a" * 49, "bell\a", " NORTH "])
def test_a_name_that_is_unfit_or_taken_is_refused(invites, name):
    add(invites, "north")
    with pytest.raises(InputError):
        add(invites, name)
    assert len(invites.read().invites) == 1


NOISED = {"dp_noise_multiplier": 5}


@pytest.mark.parametrize(
    ("run", "terms", "status", "words"),
    [
        ({}, "dp", 1, "the run has none"),
        ({"dp": "central", **NOISED}, "dp", 1, "the server's own"),
        ({"dp": "record", "dp_seeded": True, **NOISED}, "dp", 1, "seeded"),
        ({"dp": "record", **NOISED}, "dp,secure-aggregation", 1, "requires secure-aggregation"),
        ({"dp": "record", **NOISED}, None, 2, "only under local"),
    ],
)
async def test_a_site_leaves_a_run_that_misses_its_terms(tmp_path, run, terms, status, words):
    async with Federation(tmp_path / "run", **run) as federation:
        with pytest.raises(FedloomError, match=words) as caught:
            await asyncio.wait_for(federation.client(require=terms, dp_budget=8), 30)
    assert caught.value.exit_status == status
    assert not any(line.startswith("Ready") for line in federation.said)


async def test_a_site_leaves_when_a_request_breaks_what_the_welcome_promised(tmp_path):
    settings = {"dp": "local", "rounds": 5, "min_clients": 3, **NOISED}
    async with Federation(tmp_path / "run", **settings) as federation:
        federation.run.budget._with_noise = lambda query: query
        clients = await federation.clients(3, require="dp", dp_budget=8)
        with pytest.raises(FedloomError, match="an update without noise"):
            await asyncio.wait_for(clients[0], 30)
    assert not federation.sent


@pytest.mark.parametrize(
    ("term", "work"),
    [
        ("dp", {"outline": {}}),
        ("dp", {"sums": {}}),
        ("dp", {"statistic": {}}),
        ("dp", {"evaluate": {}}),
        ("dp", {"train": {"noise_multiplier": float("nan")}}),
        ("secure-aggregation", {"evaluate": {}}),
        ("secure-aggregation", {"sums": {}}),
        ("secure-aggregation", {"statistic": {}}),
        ("secure-aggregation", {"train": {}, "masking": {"sealed": {0: b"", 1: b""}}}),
    ],
)
def test_each_kind_of_request_is_held_to_the_terms(term, work):
    check_request(PrivacyTerms(), wire.from_proto(Request, pb.Request(**work)))
    with pytest.raises(FedloomError, match=f"requires {term}"):
        check_request(PrivacyTerms(require=term), wire.from_proto(Request, pb.Request(**work)))
