"""A client's own model, from the folder of a run whose clients were on this machine."""

from pathlib import Path

from ...client.memory import Memory
from ...client.state import CLIENTS, StateStore
from ...common.errors import InputError
from ...common.updates.weights import Weights
from ...server.storage.checkpoint import Checkpoint


def weights_of_client(folder: Path, checkpoint: Checkpoint, client: int) -> Weights:
    """The last global model, with this client's own tensors in it."""
    state, clients = checkpoint.state, checkpoint.settings["clients"]
    if not 0 <= client < clients:
        raise InputError(f"There is no client {client}: they are numbered from 0 to {clients - 1}.")
    stored = StateStore(folder / CLIENTS, checkpoint.run, client, client).recall(
        state.request(client)
    )
    if stored is None:
        raise InputError(
            f"{folder} does not have client {client}'s state. One that was started by hand keeps "
            "its model for itself, with `fedloom client --out`."
        )
    if not (own := Memory.decode(stored).personal):
        raise InputError(
            f"Client {client} has no model of its own: the run has no personal models, or none of "
            "this client's updates has counted."
        )
    return state.weights | own
