"""The invites that are each one site's own, in a file that a server and `fedloom invite` share.

It holds no token, only the hash of each. It is replaced whole, so a reader needs no lock.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import filelock
from pydantic import BaseModel

from ...common.errors import InputError
from ...common.files import read_small, replace
from ...common.invite import TOKEN_BYTES, Code
from ...common.tables.cell_syntax import normalize_key
from ...common.text import did_you_mean, sanitize

MOST, LONGEST_NAME = 1_000, 48
PATIENCE = 5  # seconds to wait for another writer


class Named(BaseModel):
    name: str
    token_sha256: str
    fingerprint: str  # of the certificate that it was made for, and is void without
    added: datetime
    last_came: datetime | None = None
    revoked: datetime | None = None

    def is_good_for(self, fingerprint: bytes) -> bool:
        return not self.revoked and self.fingerprint == fingerprint.hex()


class Book(BaseModel):
    invites: list[Named] = []
    addresses: list[str] = []  # at which the last server could be reached

    def find(self, name: str) -> Named | None:
        return next(
            (each for each in self.invites if normalize_key(each.name) == normalize_key(name)), None
        )


class Invites:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "invites.json"

    def read(self) -> Book:
        """Raises OSError, or InputError if the file is damaged."""
        try:
            return Book.model_validate_json(read_small(self.path))
        except FileNotFoundError:
            return Book()
        except ValueError:
            raise InputError(
                f"{self.path} is damaged, so no named invite works. Restore it, or delete it and "
                "add the invites again."
            ) from None

    def add(self, name: str, fingerprint: bytes) -> Code:
        name, code = " ".join(name.split()), Code(fingerprint, secrets.token_bytes(TOKEN_BYTES))
        if not name or sanitize(name, LONGEST_NAME) != name:
            raise InputError(f"A name has from 1 to {LONGEST_NAME} printable characters.")
        with self.editing() as book:
            if (old := book.find(name)) and old.is_good_for(fingerprint):
                raise InputError(f"{old.name} has an invite. To replace it, revoke it first.")
            new = Named(
                name=name,
                token_sha256=token_hash(code.metadata[1]),
                fingerprint=fingerprint.hex(),
                added=now(),
            )
            book.invites = [*(each for each in book.invites if each is not old), new]
            if len(book.invites) > MOST:
                raise InputError(f"A machine keeps at most {MOST:,} invites.")
        return code

    def revoke(self, name: str) -> str:
        """Returns the name as it was added."""
        with self.editing() as book:
            if not (named := book.find(name)):
                hint = did_you_mean(name, [each.name for each in book.invites])
                raise InputError(f"{self.path} has no invite for {sanitize(name, 64)}.{hint}")
            named.revoked = named.revoked or now()
        return named.name

    @contextmanager
    def editing(self) -> Iterator[Book]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self.path.with_suffix(".lock"), timeout=PATIENCE):
                yield (book := self.read())
                replace(self.path, book.model_dump_json(indent=2).encode(), 0o600)
        except OSError as error:
            cause = error.strerror or "another program holds its lock"
            raise InputError(f"Cannot use {self.path}: {cause}. Check --state-dir.") from error


def token_hash(authorization: str) -> str:
    return hashlib.sha256(authorization.encode()).hexdigest()


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
