"""The last global model that a client has seen, which is its result if it misses the run's end.

A client that has a result folder also stores the model in its state folder, so that it outlasts a
restart. This module imports PyTorch only when it reads or writes that file.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..common.files import atomic_writer
from ..common.messages import GlobalModel, Request, TrainRequest, Welcome

DESCRIPTION = ".description"  # The tensor that holds the other fields, as UTF-8 JSON.


@dataclass(frozen=True)
class ReceivedModel:
    """A global model from the server, with what a client needs to score it and to save it."""

    model: GlobalModel
    round: int  # The round that produced the model.
    welcome: Welcome  # Describes the run, even to a client that connected after it had finished.
    pretrained_config: bytes | None = None  # For such a client, if the model is pretrained.
    last_counted: str = ""  # With personal models, the exchange whose state holds the client's.


class LatestModel:
    """Keeps the latest global model that a client has received, in case it misses the final one.

    Args:
        state_root: The folder for the client's state.
        out: The client's result folder, if it has one.

    Attributes:
        received: The last model that this process has seen, until it has become a result.
    """

    def __init__(self, state_root: Path, out: Path | None) -> None:
        self.received: ReceivedModel | None = None
        self._path = None
        if out:
            tag = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
            self._path = state_root / f"latest-{tag}.model"

    def remember(self, request: Request, welcome: Welcome) -> None:
        """Store the global model that came with a server's request, unless it is untrained."""
        # A round starts from the previous one's model.
        number = request.round - 1 if isinstance(request.work, TrainRequest) else request.round
        if not request.model or number < 1:
            return
        previous = self.received
        self.received = ReceivedModel(request.model, number, welcome, None, request.last_counted)
        if not (previous and _describe(previous) == _describe(self.received)):
            self._store(self.received)

    def stored(self) -> ReceivedModel | None:
        """Read the last global model that this client saved before it was restarted.

        There is none if that model has already been written to the client's result folder.
        """
        if not (self._path and self._path.is_file()):
            return None
        from ..common.updates.weights import decode

        with suppress(OSError, ValueError, KeyError, TypeError):
            tensors = decode(self._path.read_bytes())
            fields = json.loads(tensors.pop(DESCRIPTION).numpy().tobytes())
            model = GlobalModel(tensors, fields.pop("sha256"))
            welcome = replace(Welcome(**fields.pop("welcome")), is_over=True)
            return ReceivedModel(model, welcome=welcome, **fields)
        return None

    def forget(self) -> None:
        """Discard the saved fallback model, since the client now has its result from the run."""
        self.received = None
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def _store(self, received: ReceivedModel) -> None:
        if not self._path:
            return
        import torch

        from ..common.updates.zero_copy import SafetensorsView

        description = torch.frombuffer(bytearray(_describe(received)), dtype=torch.uint8)
        tensors = received.model.tensors | {DESCRIPTION: description}
        with suppress(OSError), atomic_writer(self._path, is_secret=True) as file:
            file.writelines(SafetensorsView(tensors).pieces)


def _describe(received: ReceivedModel) -> bytes:
    """Return the metadata of a received global model as JSON, without the tensors."""
    fields = {
        "sha256": received.model.sha256,
        "round": received.round,
        "welcome": asdict(received.welcome),
        "last_counted": received.last_counted,
    }
    return json.dumps(fields).encode()
