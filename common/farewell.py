"""A note beside the invite file that the run is finished, for clients too late to be told."""

from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from ..proto import federation_pb2 as pb
from .files import read_small, replace


def leave(invite_file: Path, finished: pb.Finished) -> None:
    with suppress(OSError):  # Such clients then give up after reconnect_timeout.
        replace(_beside(invite_file), json_format.MessageToJson(finished).encode(), 0o600)


def remove(invite_file: Path) -> None:
    with suppress(OSError):
        _beside(invite_file).unlink()


def read(invite_file: Path) -> pb.Finished | None:
    with suppress(OSError, ValueError, json_format.ParseError):
        return json_format.Parse(read_small(_beside(invite_file)), pb.Finished(), True)
    return None


def _beside(invite_file: Path) -> Path:
    return Path(f"{invite_file}.finished")
