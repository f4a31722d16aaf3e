"""A site's record of the runs that it has taken part in, and with which data and code.

Once a client is ready, the server gives it the run's *ticket*, a secret that is the same for all
sites. A finished run sends its model only to a client that proves that it has the ticket. So the
server needs no list of its sites, which central DP would forbid.

The client stores the ticket together with the fingerprint of its data and its code:

    STATE_DIR/joined/RUN/NAME.json

The fingerprint never leaves the site. The client itself refuses to go on, or to take the model,
with other data or code. This module does not import PyTorch, since a client reads its tickets
before it connects.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from ..common.errors import NotAMemberError, PreflightError
from ..common.files import write_atomically
from ..common.fingerprints.parts import FingerprintPart, digest_of, digests_by_key, first_change
from ..common.leave_reasons import LeaveReason
from ..common.messages import MAX_CLAIMS, NOT_A_MEMBER, ShardClaim, Welcome, run_tag

JOINED_FOLDER = "joined"


@dataclass(frozen=True)
class Membership:
    """A site's stored record that it joined a run, with hashes of the data and code that it used.

    The names of the fields are the keys of the stored JSON.
    """

    run: str  # The `run_tag` of the run.
    shard: int
    name: str  # The server's name for the client.
    data_path: str  # The path of the site's private data, or empty if it has none.
    fingerprint: dict[str, str]
    # The folder and the key of the client's state. They follow from the path and the order of its
    # data when it first joins, and stay the same if the file is later moved or sorted.
    state_folder: str
    state_key: int
    ticket: str = ""
    has_trained: bool = False

    @property
    def file_name(self) -> str:
        """The name of this record's JSON file, which differs between sites on one machine."""
        return f"{digest_of(str(self.state_key), *self.fingerprint.values())}.json"

    @property
    def has_lost_path(self) -> bool:
        """Whether this record lacks a data path that still exists.

        Either the site's data never had a path, or it has since been moved or deleted. The path
        then cannot be used to tell this site from another on the same machine.
        """
        return not (self.data_path and Path(self.data_path).exists())


class Memberships:
    """Reads and writes this machine's records of which runs its sites have joined.

    Such a record is called a membership. Its fingerprint is the hashes of the site's data and code.

    Several sites may share a machine, so a client looks for the membership with its fingerprint.

    Args:
        folder: Where to store the memberships, or None to hold this client's only in memory.
        data_path: The path of the client's private data, if it has one.
    """

    def __init__(self, folder: Path | None = None, data_path: Path | None = None) -> None:
        self._folder = folder
        self._data_path = str(data_path.resolve()) if data_path else ""
        self._current: Membership | None = None

    def tickets(self) -> list[bytes]:
        """Return the secrets that prove that this machine's sites took part in recent runs.

        The server of each run gave out one such secret, its ticket.
        """
        return list(dict.fromkeys(bytes.fromhex(each.ticket) for each in self._read()))

    def moved_claims(self) -> list[ShardClaim]:
        """Return the shard numbers that this client may have had before its data was moved.

        This machine records the data path and the shard number of each site that joins a run. If a
        recorded path no longer exists, this client may be that site with its data in a new place.
        So the client asks the server for one of those numbers.
        """
        if not self._data_path:
            return []
        moved = [each for each in self._read() if each.data_path and each.has_lost_path]
        file_name = Path(self._data_path).name
        moved.sort(key=lambda each: Path(each.data_path).name != file_name)
        return [ShardClaim(each.run, each.shard) for each in moved]

    def join(
        self, welcome: Welcome, parts: Sequence[FingerprintPart], state_folder: str, state_key: int
    ) -> Membership:
        """Create and return a record that says that this site is joining a run.

        The record holds hashes of the site's data and code. It is not saved until the server has
        accepted the client and `admit` is called.

        A site that has joined before keeps its earlier `state_folder` and `state_key`, so that it
        finds its saved training state again. Raises PreflightError if the site has already trained
        in this run with other data or code.
        """
        joined = Membership(
            run=run_tag(welcome.run),
            shard=welcome.shard,
            name=welcome.name,
            data_path=self._data_path,
            fingerprint=digests_by_key(parts),
            state_folder=state_folder,
            state_key=state_key,
        )
        if earlier := self._find(welcome, parts):
            joined = replace(joined, ticket=earlier.ticket, has_trained=earlier.has_trained)
            if any(part.kind == "data" for part in parts):
                joined = replace(joined, state_key=earlier.state_key)
                if earlier.has_lost_path or earlier.data_path == self._data_path:
                    joined = replace(joined, state_folder=earlier.state_folder)
        else:
            for other, change in self._changes_of_this_site(welcome, parts):
                if other.has_trained:
                    is_code = change.kind == "code"
                    reason = LeaveReason.CODE_CHANGED if is_code else LeaveReason.DATA_CHANGED
                    raise PreflightError(_describe_change(change), leave_reason=reason)
                self._delete(other)  # Until it has trained, a site may correct its files.
        self._current = joined
        return joined

    def admit(self, ticket: bytes) -> None:
        """Save the record that this site has joined a run, once the server has accepted it.

        `ticket` is the server's secret with which the site can later prove that it took part.
        """
        if self._current:
            self._store(replace(self._current, ticket=ticket.hex()))

    def note_training(self) -> None:
        """Record that the site has trained, before its update is sent."""
        if self._current and not self._current.has_trained:
            self._store(replace(self._current, has_trained=True))

    def check_for_result(self, welcome: Welcome, parts: Sequence[FingerprintPart]) -> int:
        """Check that this site may receive a finished run's model, and return its shard number.

        The number comes from the site's own record if it has one, since the server may not know it.
        Raises NotAMemberError unless the site took part in the run with its present data and code.
        """
        if membership := self._find(welcome, parts):
            return membership.shard
        for other, change in self._changes_of_this_site(welcome, parts):
            if not other.has_lost_path or other.name == welcome.name:
                raise NotAMemberError(f"This site gets no model, as {_describe_change(change)}")
        if not welcome.trusts_claim:
            raise NotAMemberError(NOT_A_MEMBER)
        return welcome.shard

    def _find(self, welcome: Welcome, parts: Sequence[FingerprintPart]) -> Membership | None:
        """Return the stored record that shows that this site has joined the run before, or None.

        A record matches only if its hashes of the data and the code equal those in `parts`.
        """
        same = [
            each for each in self._read(welcome.run) if not first_change(each.fingerprint, parts)
        ]
        return max(same, key=lambda each: each.has_trained, default=None)

    def _changes_of_this_site(
        self, welcome: Welcome, parts: Sequence[FingerprintPart]
    ) -> list[tuple[Membership, FingerprintPart]]:
        """Find the times that this site joined the run before, but with other data or code.

        Returns pairs of a stored record and the first piece of data or code that has changed since.

        A record counts as this site's if it has the same site name or the same data path. A record
        without an existing data path also counts if it has the same shard number.
        """
        changes = []
        for each in self._read(welcome.run):
            is_same_site = (
                (each.name and each.name == welcome.name)
                or (each.data_path and each.data_path == self._data_path)
                or (each.has_lost_path and each.shard == welcome.shard)
            )
            if is_same_site and (change := first_change(each.fingerprint, parts)):
                changes.append((each, change))
        return changes

    def _read(self, run: str | None = None) -> list[Membership]:
        """Read the records of sites that joined one run, or recent runs. Skip damaged files."""
        current = self._current
        found = []
        if current and current.ticket and (run is None or current.run == run_tag(run)):
            found.append(current)
        for folder in self._run_folders(run):
            for file in sorted(folder.glob("*.json")):
                with suppress(OSError, ValueError):
                    membership = _MEMBERSHIP_JSON.validate_json(file.read_bytes())
                    if bytes.fromhex(membership.ticket):
                        found.append(membership)
        return found

    def _run_folders(self, run: str | None) -> list[Path]:
        if self._folder:
            with suppress(OSError):
                if run is not None:
                    return [self._folder / run_tag(run)]
                folders = sorted(self._folder.iterdir(), key=lambda each: -each.stat().st_mtime)
                return folders[:MAX_CLAIMS]
        return []

    def _store(self, membership: Membership) -> None:
        """Remember that this site has joined a run, and save that record if the disk allows."""
        self._current = membership
        if self._folder:
            with suppress(OSError):
                folder = self._folder / membership.run
                self._folder.mkdir(0o700, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                content = json.dumps(asdict(membership)).encode()
                write_atomically(folder / membership.file_name, content, 0o600)

    def _delete(self, membership: Membership) -> None:
        if self._folder:
            with suppress(OSError):
                (self._folder / membership.run / membership.file_name).unlink()


_MEMBERSHIP_JSON = TypeAdapter(Membership)


def _describe_change(change: FingerprintPart) -> str:
    return (
        f"{change.label} has changed since this site took part in the run. Put it back as it was, "
        f"or have the server start a new run for the new {change.kind}, with another --out. If "
        "this is another site, give it its own --state-dir."
    )
