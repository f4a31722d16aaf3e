"""A data set of tokenized chats, from which each client's share of the data is taken."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState

from ..data.catalog import Indices
from ..data.holdout import Keys, hash_contents
from ..data.shard import Batch, Shard
from ..errors import InputError
from ..json_lines import line_error
from ..settings import Experiment
from ..text import pluralize, sanitize
from .records import find_chat_files, read_chats
from .tokenizer import TokenizedChat, tokenize_chat


@dataclass(frozen=True)
class ChatSource:
    """Tokenized chats with numbered rows.

    Attributes:
        chats: The chats that have an answer within the limit on tokens.
        record_keys: A hash of each chat without its answers, for the holdout split.
        content_hashes: A hash of each whole chat.
        file_of_row: The number of the file that each chat is from.
        site_names: The name of each file, if they are from a folder.
        notes: A line for each file, with its numbers of chats and tokens. They are never sent.
    """

    chats: Sequence[TokenizedChat]
    record_keys: Keys
    content_hashes: Keys
    file_of_row: Indices
    site_names: Sequence[str]
    notes: Sequence[str]
    classes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.chats)

    @property
    def fingerprint(self) -> str:
        """Return a hash of all chats, in their order."""
        return hashlib.sha256(self.content_hashes.astype("<u8").tobytes()).hexdigest()

    def shard(self, rows: Indices, experiment: Experiment, to_score: bool = False) -> "ChatShard":
        """Return the chats in the given rows as a `Shard`, which yields batches of them."""
        return ChatShard(self, rows, shuffle=experiment.training.shuffle)

    def fetch(
        self, rows: Indices, size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Yield batches that are lists of chats. They are padded only as they enter the model."""
        for start in range(0, len(rows), size):
            chats = [self.chats[row] for row in rows[start : start + size]]
            yield Batch(chats, len(chats))


class ChatShard(Shard):
    """A subset of a data set's tokenized chats, such as those of one client.

    Attributes:
        scored: A cache of each chat's summed loss, under the checksum of the last model scored.
            Subsets of this shard share the cache, since `--compare-alone` scores ten
            overlapping subsets with the same model.
    """

    def __init__(self, source: ChatSource, rows: Indices, *, shuffle: bool) -> None:
        super().__init__(
            rows,
            source.fetch,
            shuffle=shuffle,
            rows_to_bytes=lambda rows: source.content_hashes[rows].astype("<u8").tobytes(),
        )
        self.source = source
        self.scored: dict[str, dict[int, float]] = {}

    @property
    def num_tokens(self) -> int:
        """The number of tokens in the answers of these chats."""
        return sum(self.source.chats[row].answer_tokens for row in self.rows)


def read_chat_source(path: Path, tokenizer: Any, max_tokens: int) -> ChatSource:
    """Read and tokenize a file of chats, or a folder of such files."""
    files = find_chat_files(path)
    chats, keys, hashes, file_of_row, notes = [], [], [], [], []
    for file_number, file in enumerate(files):
        in_file = []
        for number, chat in read_chats(file):
            try:
                tokenized = tokenize_chat(tokenizer, chat, max_tokens)
            except Exception as error:  # A template can raise anything.
                problem = f"the model's chat template refuses it ({sanitize(str(error), 200)})."
                raise line_error(file, number, f"{problem} Correct or delete it.") from None
            in_file.append(tokenized)
            if tokenized.answer_tokens:
                chats.append(tokenized)
                contents = [chat.encode(with_answers=False), chat.encode(with_answers=True)]
                key, content_hash = hash_contents(contents)
                keys.append(key)
                hashes.append(content_hash)
                file_of_row.append(file_number)
        notes.append(_describe(file, in_file, max_tokens))
    return ChatSource(
        chats=chats,
        record_keys=np.array(keys, np.uint64),
        content_hashes=np.array(hashes, np.uint64),
        file_of_row=np.array(file_of_row, np.int64),
        site_names=[file.stem for file in files] if path.is_dir() else [],
        notes=notes,
    )


def _describe(file: Path, chats: Sequence[TokenizedChat], max_tokens: int) -> str:
    """Return a line that tells the user how many chats and answer tokens a file has.

    Raises InputError if the file has no chat with an answer within the first `max_tokens` tokens.
    """
    if not chats:
        raise InputError(f"{file} has no chats. Write one on each line.")
    tokens = sum(chat.answer_tokens for chat in chats)
    if not tokens:
        raise InputError(
            f"No chat in {file} reaches its answer within {max_tokens:,} tokens. Raise the run's "
            "--max-tokens."
        )
    text = f"{file}: {pluralize(len(chats), 'chat')}, with {pluralize(tokens, 'token')} of answers."
    if cut := sum(chat.is_cut for chat in chats):
        text += f" --max-tokens {max_tokens} cuts {cut:,} of them."
    if left_out := sum(not chat.answer_tokens for chat in chats):
        text += f" Left out, with no answer before the cut: {left_out:,}."
    return text
