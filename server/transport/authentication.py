"""Deciding who may call a server that uses TLS.

A client presents the token of an invite. That is either the machine's *shared invite*, which the
server prints, or a *named invite*, which `fedloom invite add` makes for one site. Named invites are
listed in invites.json, a file that the server and `fedloom invite` share. The file holds only the
hash of each token. It is always replaced whole, so a reader needs no lock.
"""

import asyncio
import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import grpc
from pydantic import BaseModel

from ...common.errors import InputError
from ...common.events import EventBus
from ...common.files import read_small_file, write_atomically
from ...common.invite import TOKEN_BYTES, TOKEN_HEADER, Invite, InviteCode
from ...common.operator_key import PROOF_HEADER, is_operator_proof
from ...common.tables.cell_syntax import normalize_key
from ...common.text import did_you_mean, sanitize

MAX_INVITES = 1_000
MAX_NAME_LENGTH = 48
EDIT_LOCK_TIMEOUT = 5  # seconds to wait for another writer of invites.json
REJECTION_LOG_INTERVAL = 10  # seconds, so that strangers cannot fill the log
HEALTH_CHECK_METHOD = "/grpc.health.v1.Health/Check"
STATUS_METHOD = "/fedloom.Federation/Status"

Metadata = Iterable[Any] | None  # the headers of a gRPC call


class NamedInvite(BaseModel):
    """The stored entry for one site's invite. The field names are the keys in invites.json."""

    name: str
    token_sha256: str
    fingerprint: str  # of the server's certificate; the invite is void with any other
    added: datetime
    last_came: datetime | None = None  # when the site last joined
    revoked: datetime | None = None

    def is_valid_for(self, fingerprint: bytes) -> bool:
        """Return whether a site's invite is for this TLS certificate, and is not revoked."""
        return not self.revoked and self.fingerprint == fingerprint.hex()


class InviteList(BaseModel):
    """The content of invites.json: each site's access credential, and the server's addresses."""

    invites: list[NamedInvite] = []
    addresses: list[str] = []  # at which this machine's last server could be reached

    def find(self, name: str) -> NamedInvite | None:
        """Return the invite with this name, in any letter case, or None if there is none."""
        key = normalize_key(name)
        return next((invite for invite in self.invites if normalize_key(invite.name) == key), None)


class InviteFile:
    """Reads and edits invites.json, which lists the sites that may connect to this machine."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "invites.json"

    def read(self) -> InviteList:
        """Return the list of invites, which is empty if the file does not exist.

        Raises InputError if the file is damaged, and OSError if it cannot be read.
        """
        try:
            return InviteList.model_validate_json(read_small_file(self.path))
        except FileNotFoundError:
            return InviteList()
        except ValueError:
            raise InputError(
                f"{self.path} is damaged, so no named invite works. Restore it, or delete it and "
                "add the invites again."
            ) from None

    def add(self, name: str, fingerprint: bytes) -> InviteCode:
        """Create a site's invite for the certificate with this fingerprint, and return its code.

        The code is not stored, so this is the only time that it can be shown.
        """
        name = " ".join(name.split())
        if not name or sanitize(name, MAX_NAME_LENGTH) != name:
            raise InputError(f"A name has from 1 to {MAX_NAME_LENGTH} printable characters.")
        code = InviteCode(fingerprint, secrets.token_bytes(TOKEN_BYTES))
        with self.editing() as content:
            old = content.find(name)
            if old and old.is_valid_for(fingerprint):
                raise InputError(f"{old.name} has an invite. To replace it, revoke it first.")
            new = NamedInvite(
                name=name,
                token_sha256=hash_token(code.authorization),
                fingerprint=fingerprint.hex(),
                added=_now(),
            )
            content.invites = [*(invite for invite in content.invites if invite is not old), new]
            if len(content.invites) > MAX_INVITES:
                raise InputError(f"A machine keeps at most {MAX_INVITES:,} invites.")
        return code

    def revoke(self, name: str) -> str:
        """Revoke a site's invite, and return the site's name as it was spelled when added."""
        with self.editing() as content:
            if not (invite := content.find(name)):
                hint = did_you_mean(name, [each.name for each in content.invites])
                raise InputError(f"{self.path} has no invite for {sanitize(name, 64)}.{hint}")
            invite.revoked = invite.revoked or _now()
        return invite.name

    @contextmanager
    def editing(self) -> Iterator[InviteList]:
        """Lock the file and yield its content, which is saved if the block ends without error."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self.path.with_suffix(".lock"), timeout=EDIT_LOCK_TIMEOUT):
                content = self.read()
                yield content
                write_atomically(self.path, content.model_dump_json(indent=2).encode(), 0o600)
        except OSError as error:
            cause = error.strerror or "another program holds its lock"
            raise InputError(f"Cannot use {self.path}: {cause}. Check --state-dir.") from error


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a gRPC call whose headers have no valid access token, before any message is read.

    A token comes from one site's own (named) invite, or from `code`, the invite that all sites may
    share. With `named_only`, the shared invite cannot be used to join. It then works only for
    asking the run's status, and only if `is_operator` confirms that the caller is the person who
    runs the server. Health checks need no token.
    """

    def __init__(
        self,
        code: InviteCode,
        invite_file: InviteFile,
        named_only: bool,
        events: EventBus,
        is_operator: Callable[[Metadata], bool] = lambda metadata: False,
    ) -> None:
        self._is_operator = is_operator
        self._shared_code = code
        self._invite_file = invite_file
        self._named_only = named_only
        self._events = events
        self._invite_list = InviteList()
        self._last_warning = ""
        self._next_rejection_log = 0.0  # on the monotonic clock

    def refresh(self) -> None:
        """Read the named invites again, since `fedloom invite` may have changed them.

        While the file is damaged, no named invite is accepted.
        """
        try:
            self._invite_list = self._invite_file.read()
            self._last_warning = ""
        except InputError as error:
            self._invite_list.invites = []
            if self._last_warning != str(error):
                self._last_warning = str(error)
                self._events.emit("warning", f"Warning: {error}", about="invites")
        except OSError:  # Windows cannot read a file while it is being replaced.
            pass

    def find_named_invite(self, metadata: Metadata) -> NamedInvite | None:
        """Return the site-specific invite whose access token a gRPC call carries, or None."""
        token_sha256 = hash_token(_authorization(metadata))
        fingerprint = self._shared_code.fingerprint
        for invite in self._invite_list.invites:
            if invite.is_valid_for(fingerprint) and invite.token_sha256 == token_sha256:
                return invite
        return None

    @property
    def certificate(self) -> bytes:
        """The fingerprint of the server's certificate."""
        return self._shared_code.fingerprint

    def accepts(self, metadata: Metadata) -> bool:
        """Return whether a gRPC call carries an access token that the server accepts."""
        has_shared_token = has_token(metadata, self._shared_code)
        return (has_shared_token and not self._named_only) or self.find_named_invite(
            metadata
        ) is not None

    def name_for_shared_invite(self, name: str) -> str:
        """Return the name to show for a client that used the invite that all sites may share.

        If another site has its own invite under that name, the name is marked, so that the client
        cannot pose as that site.
        """
        return f"{name} (not vouched for)" if self._invite_list.find(name) else name

    async def record_join(self, invite: NamedInvite) -> None:
        """Record in invites.json that a site has just joined with its named invite."""

        def write() -> None:
            with suppress(InputError), self._invite_file.editing() as content:
                stored = content.find(invite.name)
                if stored and stored.token_sha256 == invite.token_sha256:
                    stored.last_came = _now()

        await asyncio.to_thread(write)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        """Return the handler for an incoming gRPC call: the real one, or one that refuses it."""
        if handler_call_details.method == HEALTH_CHECK_METHOD:
            return await continuation(handler_call_details)
        self.refresh()
        metadata = handler_call_details.invocation_metadata
        asks_status = handler_call_details.method == STATUS_METHOD
        if self.accepts(metadata) or (asks_status and self._is_operator(metadata)):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, messages: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        """Log a call that has no valid token, and end it as unauthenticated."""
        if time.monotonic() >= self._next_rejection_log:
            self._next_rejection_log = time.monotonic() + REJECTION_LOG_INTERVAL
            peer = context.peer()
            cause = "its token is wrong"
            self._events.emit("rejection", f"Turned away {peer}: {cause}.", peer=peer, cause=cause)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is wrong.")


def has_token(metadata: Metadata, code: InviteCode) -> bool:
    """Return whether a gRPC call's headers carry the access token of the given invite."""
    return hmac.compare_digest(_authorization(metadata).encode(), code.authorization.encode())


def comes_from_operator(metadata: Metadata, state_dir: Path, server: Invite) -> bool:
    """Return whether a gRPC call proves that it comes from the person who runs this server.

    A call with a site's own invite counts as that site's, even from the server's user account.
    """
    if server.code and not has_token(metadata, server.code):
        return False
    return is_operator_proof(str(dict(metadata or ()).get(PROOF_HEADER, "")), state_dir, server)


def hash_token(authorization: str) -> str:
    """Return the hash that invites.json stores for the value of an authorization header."""
    return hashlib.sha256(authorization.encode()).hexdigest()


def _authorization(metadata: Metadata) -> str:
    """Return the value of a call's authorization header, or an empty string if it has none."""
    return str(dict(metadata or ()).get(TOKEN_HEADER, ""))


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
