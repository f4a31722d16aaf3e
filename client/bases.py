"""What a client keeps from run to run of a frozen base: its tensors, and a pretrained one's
configuration. Each file is named by its checksum, and checked against that when it is read."""

from contextlib import suppress
from pathlib import Path

from ..common.errors import InputError
from ..common.messages import Welcome
from ..common.pretrained.base import Base
from ..common.pretrained.finding import find_base, named_base
from ..common.settings import CUSTOM, ClientFiles
from ..common.updates.frozen import as_base, base_name
from ..common.updates.weights import checksum, decode, encode
from .model import LocalModel
from .shelf import Shelf


def base_for(welcome: Welcome, sent: bytes | None, own: ClientFiles, cache: Path) -> Base:
    """The server's configuration, with this machine's weights if it has some. They are never
    downloaded: if they are not the server's, the first request brings those."""
    shelf = Shelf(cache)
    if sent:
        shelf.keep_configuration(sent)
    if not (content := sent or shelf.configuration(welcome.base_sha256)):
        raise InputError(
            "The server has not sent its pretrained model's configuration. Join again."
        )
    base = Base.decode(content, "The pretrained model's configuration").model_copy(
        update={"source": None}
    )
    local = find_base(own.pretrained, download=False) if own.pretrained else None
    if not local and (name := welcome.experiment.model.pretrained) and name != CUSTOM:
        with suppress(InputError):
            local = named_base(name, download=False)
    is_alike = local and (local.library, local.config) == (base.library, base.config)
    return base.model_copy(update={"source": local.source}) if local and is_alike else base


def restore_frozen(model: LocalModel, key: str, cache: Path) -> None:
    with suppress(OSError, ValueError, KeyError, RuntimeError):  # The server sends them then.
        if checksum(tensors := decode(Shelf(cache).file(key, ".safetensors").read_bytes())) == key:
            names = (name for name in model.layout.frozen if base_name(name) in tensors)
            model.put({name: tensors[base_name(name)] for name in names})


def keep_frozen(model: LocalModel, cache: Path) -> None:
    tensors = as_base(model.frozen_tensors())
    Shelf(cache).keep(checksum(tensors), ".safetensors", encode(tensors))
