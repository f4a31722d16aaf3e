"""Who may call a server that has TLS: whoever has the shared invite, or one of their own."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import grpc

from ...common.errors import InputError
from ...common.events import Events
from ...common.invite import Code
from .invites import Book, Invites, Named, now, token_hash


class Gate(grpc.aio.ServerInterceptor):
    """Turns a call without a good token away on its headers, before any message is read."""

    def __init__(self, code: Code, invites: Invites, named_only: bool, events: Events) -> None:
        self._code, self._invites, self._named_only = code, invites, named_only
        self._events, self._quiet_until, self._fault = events, 0.0, ""
        self._book = Book()

    def refresh(self) -> None:
        """`fedloom invite` is another process. A damaged file vouches for nobody."""
        try:
            self._book, self._fault = self._invites.read(), ""
        except InputError as error:
            self._book.invites = []
            if self._fault != str(error):
                self._fault = str(error)
                self._events.say("warning", f"Warning: {error}", about="invites")
        except OSError:  # On Windows, while it is being replaced.
            pass

    def named(self, metadata: Iterable[Any] | None) -> Named | None:
        """The site's own invite that a call carries, if that is still good."""
        digest, fingerprint = token_hash(self._token(metadata)), self._code.fingerprint
        good = (each for each in self._book.invites if each.is_good_for(fingerprint))
        return next((each for each in good if each.token_sha256 == digest), None)

    def admits(self, metadata: Iterable[Any] | None) -> bool:
        shared = hmac.compare_digest(
            self._token(metadata).encode(), self._code.metadata[1].encode()
        )
        return (shared and not self._named_only) or self.named(metadata) is not None

    def unvouched(self, name: str) -> str:
        """What to call a client with the shared invite, which must not pass for a named one."""
        return f"{name} (not vouched for)" if self._book.find(name) else name

    async def note_visit(self, named: Named) -> None:
        def write() -> None:
            with suppress(InputError), self._invites.editing() as book:
                if (found := book.find(named.name)) and found.token_sha256 == named.token_sha256:
                    found.last_came = now()

        await asyncio.to_thread(write)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method == "/grpc.health.v1.Health/Check":
            return await continuation(handler_call_details)
        self.refresh()
        if self.admits(handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._turn_away)

    def _token(self, metadata: Iterable[Any] | None) -> str:
        return str(dict(metadata or ()).get(self._code.metadata[0], ""))

    async def _turn_away(
        self, messages: object, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        if time.monotonic() >= self._quiet_until:  # Strangers must not be able to fill the log.
            self._quiet_until = time.monotonic() + 10
            peer, cause = context.peer(), "its token is wrong"
            self._events.say("rejection", f"Turned away {peer}: {cause}.", peer=peer, cause=cause)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is wrong.")
