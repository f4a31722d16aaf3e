"""The task of tuning a causal language model on chats, with the loss on their answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..chat.model import answer_losses, build_language_model, split_into_passes
from ..chat.records import find_chat_files
from ..chat.source import ChatShard, ChatSource, read_chat_source
from ..chat.tokenizer import build_tokenizer
from ..data.catalog import Labels
from ..data.partition import Partition, partition
from ..data.shard import Batch, Shard
from ..data.source import NO_CLASSES, Source, content_key
from ..errors import InputError
from ..files import user_path
from ..fingerprints.data import digest_of_records
from ..inference.predictions import InferenceRequest, OnnxExport, Predictions, TestSet
from ..pretrained.lookup import find_pretrained
from ..pretrained.specs import FineTuningSpec
from ..settings import PRIVATE, Experiment
from ..settings.defaults import DEFAULT_MAX_TOKENS
from ..updates.weights import checksum
from .data import ClientData, ClientDataRequest, LoadOptions, ServerData
from .loss import Objective
from .spec import TaskSpec
from .task import BatchMetrics, Task, set_clients_to_sites
from .user_code import UserCode

MAX_EXPONENT = 200  # A diverged model's perplexity must not overflow.


class ChatTask(Task):
    """Tunes a pretrained language model on chats in JSON Lines files, by default with LoRA."""

    accepts_user_code = False
    sample_noun = "chat"
    weighs_by_tokens = True
    scores_initial_model = True
    tuning: FineTuningSpec

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        super().__init__(experiment, spec, code)
        if not (spec.pretrained and spec.pretrained.chat):
            raise InputError(
                "The server has not sent its language model's configuration. Join again."
            )
        settings = experiment.model
        self.max_tokens = settings.max_tokens or DEFAULT_MAX_TOKENS
        self.tuning = spec.tuning or FineTuningSpec(
            base=spec.pretrained,
            name=str(settings.pretrained),
            classes=(),
            tune=settings.tune or "lora",
            lora_rank=settings.lora_rank,
            lora_freeze_a=settings.lora_freeze_a,
            side=0,
            max_tokens=self.max_tokens,
        )

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the settings ask for tuning on chats."""
        return experiment.model.chat

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Download the language model, limit `max_tokens` to what it takes, and count the sites."""
        # The tokenizers library starts threads, which would not survive a fork.
        settings = {"start_method": "spawn", **values}
        if not values.get("pretrained"):
            return settings  # The check of the settings refuses this.
        chat = find_pretrained(values["pretrained"], chat=True).chat
        assert chat
        limit = chat.positions or math.inf
        if settings.setdefault("max_tokens", min(DEFAULT_MAX_TOKENS, limit)) > limit:
            raise InputError(
                f"max_tokens is {settings['max_tokens']:,}, and {values['pretrained']} takes at "
                f"most {limit:,}. Lower it."
            )
        dataset = values.get("dataset", PRIVATE)
        if dataset != PRIVATE and user_path(dataset).is_dir():
            set_clients_to_sites(settings, len(find_chat_files(user_path(dataset))), dataset)
            settings.setdefault("fraction", 1.0)
        return settings

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Describe the language model, and the limit on tokens with which chats are read."""
        pretrained = find_pretrained(str(experiment.model.pretrained), chat=True)
        return TaskSpec(pretrained=pretrained, options={"max_tokens": experiment.model.max_tokens})

    @cached_property
    def tokenizer(self) -> Any:
        """Return the language model's tokenizer, with its chat template."""
        return build_tokenizer(self.tuning.base)

    # Reading data

    def read(self, path: Path, options: LoadOptions) -> ChatSource:
        """Read and tokenize a file of chats, or a folder of such files."""
        return read_chat_source(path, self.tokenizer, self.max_tokens)

    def partition(self, train: Source, known_hash: str) -> tuple[Sequence[str], Partition]:
        """Give each client one file of a folder of chats, or split a single file at random."""
        assert isinstance(train, ChatSource)
        if train.site_names:
            return NO_CLASSES, Partition(train.file_of_row, np.bincount(train.file_of_row)[None])
        iid = self.experiment.data.model_copy(update={"partition": "iid", "min_classes": 1})
        one_class = np.zeros(len(train), np.int64)
        return NO_CLASSES, partition(one_class, 1, iid, self.experiment.schedule.seed)

    def describe_sources(self, sources: Mapping[str, Source | None]) -> list[str]:
        """Return a line for each file that counts its chats, its tokens and its truncated chats."""
        chats = (source for source in sources.values() if isinstance(source, ChatSource))
        return [line for source in chats for line in source.notes]

    def load_server_data(self, options: LoadOptions, known_hash: str = "") -> ServerData:
        """Load the server's chats, and name each site after its file."""
        data = super().load_server_data(options, known_hash)
        if not isinstance(data.train, ChatSource):
            return data
        return replace(data, site_names=data.train.site_names)

    def client_key(self, index: int, shard: Shard) -> int:
        """Return a hash of the chats, so that simulated and real sites get the same seeds."""
        return content_key(shard)

    def _client_data(
        self,
        request: ClientDataRequest,
        source: Source,
        partition_hash: str,
        rows: Labels | None = None,
    ) -> ClientData:
        """Split a client's chats into training and held-out ones, with a note that counts them.

        The note also says how many chats were truncated.
        """
        data = super()._client_data(request, source, partition_hash, rows)
        notes = [*self.describe_sources({"": source}), *data.notes]
        return replace(data, notes=notes, digest=digest_of_records(source))

    def _partition_name(self, data: ServerData) -> str:
        """Return "iid" as the partition method, since chats have no classes to spread unevenly."""
        return "iid"

    # Training and scoring

    def build_model(self) -> nn.Module:
        """Build the language model, with its adapters."""
        return build_language_model(self.tuning)

    def split_batch(self, model: nn.Module, batch: Batch) -> list[tuple[Batch, int]]:
        """Split a batch into forward passes that fit in memory, each weighted by its tokens."""
        chats = batch.content
        parts = ([chats[position] for position in each] for each in split_into_passes(model, chats))
        return [
            (Batch(part, len(part)), sum(chat.answer_tokens for chat in part)) for part in parts
        ]

    def step(self, model: nn.Module, batch: Batch, objective: Objective) -> BatchMetrics:
        """Compute the mean cross-entropy of the tokens in a batch's answers."""
        return {"loss": answer_losses(model, batch.content).mean()}

    @property
    def metric_names(self) -> list[str]:
        """Return the metrics of a language model."""
        return ["loss", "perplexity"]

    def derived_scores(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return the perplexity, which is e to the power of the mean loss of all tokens."""
        if "loss" not in means:
            return {}
        return {"perplexity": math.exp(min(means["loss"], MAX_EXPONENT))}

    @torch.no_grad()
    def score(
        self,
        model: nn.Module,
        data: Shard,
        device: torch.device,
        on_step: Callable[[float], None] = lambda done: None,
        **options: Any,
    ) -> dict[str, float]:
        """Return the mean loss of the tokens in the answers, and the perplexity."""
        assert isinstance(data, ChatShard)
        model.eval()
        trained = {name: p.cpu() for name, p in model.named_parameters() if p.requires_grad}
        if (key := checksum(trained)) not in data.scored:
            data.scored.clear()
        losses = data.scored.setdefault(key, {})
        rows = [row for row in data.rows.tolist() if row not in losses]
        chats = [data.source.chats[row] for row in rows]
        passes = split_into_passes(model, chats)
        for done, positions in enumerate(passes, 1):
            part = [chats[position] for position in positions]
            by_chat = torch.split(answer_losses(model, part).cpu(), [c.answer_tokens for c in part])
            for position, chat_losses in zip(positions, by_chat, strict=True):
                losses[rows[position]] = chat_losses.double().sum().item()
            on_step(done / len(passes))
        scores = {"loss": math.fsum(losses[row] for row in data.rows.tolist()) / data.num_tokens}
        return scores | self.derived_scores(scores)

    # Using a saved model

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Generate an answer to each prompt that is given to `fedloom predict`."""
        from ..inference.chat import answer_prompts

        return answer_prompts(model, self.tokenizer, self.tuning, request)

    def test_set(self, request: InferenceRequest) -> TestSet:
        """Read the chats on which `fedloom evaluate` scores the model."""
        test = super().test_set(request)
        return replace(test, notes=self.describe_sources({"test": test.source}))

    def export_onnx(self, model: nn.Module, out: Path) -> OnnxExport:
        """Refuse the export to ONNX, since generating text needs more than one graph."""
        raise InputError(
            "fedloom does not convert a language model to ONNX. Use --format peft or safetensors."
        )
