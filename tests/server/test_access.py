"""Invites, and what a client is told when it cannot get in."""

import asyncio
import contextlib
import dataclasses
import socket
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from fedloom.client.runner import ClientRunner
from fedloom.client.state import RunStateDir
from fedloom.client.transport import channel as client_channel
from fedloom.client.transport.join import join
from fedloom.common import wire
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.invite import Address, Invite, InviteCode
from fedloom.common.settings import (
    AccessSettings,
    ConnectionSettings,
    MachineSettings,
    ServerAddressSettings,
)
from fedloom.proto import federation_pb2 as pb
from fedloom.proto.federation_pb2_grpc import FederationStub
from fedloom.server.transport import service
from fedloom.server.transport.authentication import AuthInterceptor
from fedloom.server.transport.identity import load_identity
from support import free_port
from support.federation import Federation, until

INVITE = Invite(Address("192.168.1.20", 50051), InviteCode(bytes(range(10)), b"a secret"))


@pytest.fixture
def secure(tmp_path):
    def secure(out="run", **settings):
        return Federation(tmp_path / out, host="0.0.0.0", state_dir=tmp_path / "state", **settings)

    return secure


def with_code(invite, **changes):
    return Invite(invite.address, dataclasses.replace(invite.code, **changes)).to_text()


@given(st.binary(min_size=18, max_size=18))
def test_any_code_is_32_characters_and_comes_back_the_same(raw):
    code = InviteCode(raw[:10], raw[10:])
    assert len(code.to_text().replace("-", "")) == 32
    assert InviteCode.parse(code.to_text()) == code


@pytest.mark.parametrize(
    "retype",
    [
        str.lower,
        lambda text: text.replace("-", ""),
        lambda text: text.replace("-", " ").replace("/", " "),
        lambda text: text.replace("-", "\N{EN DASH}"),
        lambda text: text[:19] + text[19:].replace("0", "O").replace("1", "l"),
        lambda text: f"  fedloom client {text}\r\n",
        lambda text: f'"{text}"',
    ],
)
def test_an_invite_is_understood_as_people_type_it(retype):
    assert Invite.parse(retype(INVITE.to_text())) == INVITE


def test_every_single_wrong_character_is_caught():
    text = INVITE.code.to_text().replace("-", "")
    for place, right in enumerate(text):
        for wrong in set("0123456789ABCDEFGHJKMNPQRSTUVWXYZ") - {right}:
            with pytest.raises(InputError, match="typing mistake"):
                InviteCode.parse(text[:place] + wrong + text[place + 1 :])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INVITE.to_text()[:-1], "31 characters"),
        (INVITE.code.to_text(), "only the code"),
        (INVITE.to_text().replace("/", ":"), "should look like"),
        ("http://host:50051", "not a URL"),
        ("host:99999", "should look like"),
        ("a..b:1", "should look like"),
    ],
)
def test_a_malformed_invite_is_explained_without_being_echoed(text, message):
    with pytest.raises(InputError, match=message) as caught:
        Invite.parse(text)
    assert INVITE.code.to_text()[-9:-1] not in str(caught.value)


def test_the_invite_belongs_to_the_machine_until_it_is_replaced(tmp_path):
    first, again = (load_identity(tmp_path, renew=False).code for _ in range(2))
    renewed = load_identity(tmp_path, renew=True).code
    assert first == again
    assert renewed.token != first.token and renewed.fingerprint != first.fingerprint
    assert (tmp_path / "identity.json").stat().st_mode & 0o777 == 0o600
    (tmp_path / "identity.json").write_text("{")
    with pytest.raises(InputError, match=r"damaged.*--new-invite"):
        load_identity(tmp_path, renew=False)


async def test_the_invited_train_and_no_file_but_the_invite_holds_the_secret(secure, tmp_path):
    async with secure(advertise="lab.example") as federation:
        await federation.clients(3)
        await federation.finish()
    code, invite = federation.invite.code, tmp_path / "run/invite"
    assert invite.read_text() == f"lab.example:{federation.invite.address.port}/{code.to_text()}\n"
    assert invite.stat().st_mode & 0o777 == 0o600
    others = b"".join(path.read_bytes() for path in invite.parent.rglob("*.*"))
    everything = others + "".join(federation.said).encode()
    for secret in code.to_text().encode(), code.token.hex().encode(), code.token:
        assert secret not in everything


async def test_each_permanent_fault_has_its_own_message_and_no_retry(secure, tmp_path):
    async with secure() as tls, Federation(tmp_path / "plain") as plain:
        faults = {
            "refused the invite's token": with_code(tls.invite, token=bytes(8)),
            "certificate .* is not the one": with_code(tls.invite, fingerprint=bytes(10)),
            "only clients with an invite. Give the whole invite": str(tls.invite.address),
            "does not speak TLS": Invite(plain.invite.address, tls.invite.code).to_text(),
            "a client cannot connect to it": f"0.0.0.0:{tls.invite.address.port}",
        }
        for message, invite in faults.items():
            with pytest.raises(InputError, match=message):
                await asyncio.wait_for(tls.client(invite), 30)
    assert tls.said == [] and tls.texts("join") == []
    assert len(tls.texts("rejection")) == 1


async def test_the_token_is_not_sent_to_a_server_with_another_certificate(secure, monkeypatch):
    calls, intercept = [], AuthInterceptor.intercept_service

    async def watched(self, continuation, details):
        calls.append(details)
        return await intercept(self, continuation, details)

    monkeypatch.setattr(AuthInterceptor, "intercept_service", watched)
    async with secure() as federation:
        with pytest.raises(InputError):
            await federation.client(with_code(federation.invite, fingerprint=bytes(10)))
        assert not calls
        await federation.clients(1)
        assert calls


async def test_another_protocol_version_says_to_install_the_same_version(tmp_path, monkeypatch):
    hello = pb.Hello
    monkeypatch.setattr(pb, "Hello", lambda **f: hello(**f | {"protocol_version": 3}))
    async with Federation(tmp_path) as federation:
        with pytest.raises(
            FedloomError, match=r"\(protocol 2\) .* \(protocol 3\). Install the same"
        ):
            await federation.client()
    assert federation.said == [] and wire.PROTOCOL_VERSION == 2


async def give_up_on(invite):
    said = []
    settings = (
        ServerAddressSettings(invite=invite),
        AccessSettings(),
        ConnectionSettings(reconnect_timeout=1.5),
    )
    with pytest.raises(FedloomError, match=r"Giving up after 1.5 s") as caught:
        await join(
            *settings, ClientRunner(MachineSettings(), print, RunStateDir(Path()), said.append)
        )
    [line] = said  # once, however often it dials
    assert "Trying again for up to 1.5 s" in line
    return str(caught.value)


async def test_a_client_gives_up_on_a_server_that_never_comes():
    assert "Nothing is listening" in await give_up_on(f"127.0.0.1:{free_port()}")


async def test_no_answer_at_all_suggests_the_firewall_and_the_wifi(monkeypatch):
    monkeypatch.setattr(client_channel, "CONNECT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        message = await give_up_on(Invite(Address(*deaf.getsockname()), INVITE.code).to_text())
    assert "firewall" in message and "Wi-Fi" in message


async def test_proxy_variables_do_not_capture_the_connection(secure, monkeypatch):
    for name in "http_proxy", "https_proxy", "grpc_proxy", "HTTPS_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    async with secure(sizes=(20,)) as federation:
        await federation.clients(1)
        assert (await federation.finish()).state.round == 1


async def test_a_staying_client_follows_the_invite_file_to_the_next_run(secure, tmp_path):
    file = tmp_path / "invite.txt"
    async with secure("first", sizes=(20,), invite_file=file) as first:
        said = []
        worker = ClientRunner(MachineSettings(), first.load, RunStateDir(tmp_path), said.append)
        settings = (
            ServerAddressSettings(),
            AccessSettings(invite_file=file),
            ConnectionSettings(stay=True, reconnect_timeout=0.5),
        )
        client = asyncio.create_task(join(*settings, worker))
        await first.finish()
    await asyncio.sleep(1.5)  # longer than reconnect_timeout, which does not hold between runs
    async with secure("second", sizes=(20,), invite_file=file, new_invite=True, lr=0.1) as second:
        await second.finish()
    assert second.invite.code != first.invite.code
    await until(lambda: sum("Staying for the next run" in line for line in said) == 2)
    assert not client.done()
    client.cancel()


async def test_insecure_is_plain_text_with_a_warning_on_both_sides(secure):
    async with secure(sizes=(20,), insecure=True) as federation:
        await federation.client(insecure=True)
    assert federation.invite.code is None
    assert "--insecure" in federation.texts("warning")[0] and "--insecure" in federation.said[0]


async def test_strangers_get_only_the_health_check_and_starve_nobody(secure, tmp_path):
    async with secure(rounds=3) as federation, contextlib.AsyncExitStack() as stack:
        address = federation.invite.address
        for _ in range(200):
            stack.enter_context(socket.create_connection((address.host, address.port)))
        certificate = load_identity(tmp_path / "state", renew=False).certificate.encode()
        options = [("grpc.ssl_target_name_override", "fedloom")]
        channel = await stack.enter_async_context(
            grpc.aio.secure_channel(
                str(address), grpc.ssl_channel_credentials(certificate), options
            )
        )
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING

        stub = FederationStub(channel)
        for _ in range(20):
            for call in stub.Status(pb.StatusRequest()), stub.Join():
                assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
        await federation.clients(3)
        assert (await federation.finish()).metrics[-1]["participants"] == 3
    assert len(federation.texts("rejection")) <= 3


async def test_a_stream_that_never_says_hello_is_closed_and_holds_no_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "FIRST_MESSAGE_SECONDS", 0.2)
    async with (
        Federation(tmp_path) as federation,
        grpc.aio.insecure_channel(str(federation.invite.address)) as channel,
    ):
        assert await FederationStub(channel).Join().code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert federation.texts("join") == []


async def test_a_message_larger_than_a_chunk_ends_only_that_stream(tmp_path):
    async with Federation(tmp_path) as federation:
        await federation.clients(2)
        async with federation.scripted() as odd:
            await odd.request()
            with contextlib.suppress(grpc.RpcError):
                await odd.send(chunk=pb.Chunk(data=bytes(2 * wire.CHUNK_BYTES)))
            assert (await federation.finish()).metrics[-1]["dropped"] == 1
