"""A pretrained body with a new head, and LoRA (Hu et al., 2022) in between.

    W x  ->  W x + 2 B A x,   with W frozen, A of r rows, and B zero at first

The server averages A and B apart, and mean(B) mean(A) is not mean(B A). With A frozen it is
(FFA-LoRA; Sun et al., 2024).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import InputError
from .base import Base, Tuning, blaming, library
from .libraries import native

LORA_SCALE = 2
SHORT = 12  # tokens, below which a pass of its own saves nothing
ATTENTION = ("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "q", "v", "qkv", "c_attn")


class Classifier(nn.Module):
    """It takes texts, images from 0 to 1, or the rows that `features` has made of those."""

    has_constant_buffers = True

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        seed, base = torch.initial_seed(), tuning.base
        with blaming("Cannot build the pretrained model"):
            body, self.head_name = native(base, len(tuning.classes))
            self._tokenize = _tokenizer(base) if base.tokenizer else None
            self._side, self._pooling, self._tune = tuning.side, base.pooling, tuning.tune
            self._colours = base.mean, base.std
            self.body = body.requires_grad_(tuning.tune == "all")
            width, used = self._cut_off_head()
            torch.default_generator.manual_seed(seed)  # The same, however the body was loaded.
            if tuning.tune == "lora":
                self._add_lora(tuning, used)
        self.head = nn.Linear(width, len(tuning.classes))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.train()

    def forward(self, inputs: Tensor | Sequence[str]) -> Tensor:
        are_features = isinstance(inputs, Tensor) and inputs.ndim == 2
        scores: Tensor = self.head(inputs if are_features else self.features(inputs))
        return scores

    def features(self, inputs: Tensor | Sequence[str]) -> Tensor:
        if isinstance(inputs, Tensor):
            return _logits(self.body(self.prepared(inputs)))
        ids, mask = self.tokens(inputs)
        # Padding would be most of the work, so texts of like length pass together.
        lengths, order = mask.sum(1).cpu().sort(stable=True)
        bands = lengths.clamp(min=SHORT).log().div(math.log(1.5)).ceil()
        sizes = torch.unique_consecutive(bands, return_counts=True)[1]
        groups = zip(torch.split(order, sizes.tolist()), lengths[sizes.cumsum(0) - 1], strict=True)
        parts = [self.pooled(ids[rows, :longest], mask[rows, :longest]) for rows, longest in groups]
        return torch.cat(parts)[order.argsort()]

    def prepared(self, images: Tensor) -> Tensor:
        if tuple(images.shape[2:]) != (size := (self._side, self._side)):
            images = nn.functional.interpolate(images, size, mode="bicubic").clamp(0, 1)
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in self._colours)
        return (images - mean) / std  # This also makes three colours of grey.

    def tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Their numbers, padded to the longest, and a mask that is 1 where there is a token."""
        assert self._tokenize
        ids, mask = self._tokenize(texts)
        device = next(self.parameters()).device
        return ids.to(device), mask.to(device)

    def pooled(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = _logits(self.body(input_ids=ids, attention_mask=mask))
        if self._pooling == "first":
            return states[:, 0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps the statistics that the weights go with: a site's rows have others."""
        super().train(mode)
        for module in self.body.modules():
            if self._tune == "head" or hasattr(module, "running_mean"):
                module.training = False
        return self

    @torch.no_grad()
    def _cut_off_head(self) -> tuple[int, list[str]]:
        """The body then gives features. Returns their number, and the layers that a pass calls."""
        used: list[str] = []
        hooks = [
            layer.register_forward_hook(lambda *_, name=name: used.append(name))
            for name, layer in self.body.named_modules()
        ]
        example: Any = ["a"] if self._tokenize else torch.rand(1, 3, self._side, self._side)
        whole, head = self.features(example), self.body.get_submodule(self.head_name)
        for hook in hooks:
            hook.remove()
        self.body.set_submodule(self.head_name, nn.Identity())
        features = self.features(example)
        if features.ndim != 2 or not torch.allclose(head(features), whole, rtol=1e-3, atol=1e-3):
            raise InputError(
                "This pretrained model does not end in one linear layer. Choose another."
            )
        return features.shape[1], used

    def _add_lora(self, tuning: Tuning, used: list[str]) -> None:
        """To attention's queries and values or, where there are none, to every plain layer."""
        peft, layers = library("peft"), {name: self.body.get_submodule(name) for name in used}
        plain = [
            name
            for name, layer in layers.items()
            if (isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1)
            or type(layer).__name__ == "Conv1D"
        ]
        targets = [name for name in plain if name.rpartition(".")[2] in ATTENTION] or plain
        config = peft.LoraConfig(
            r=tuning.lora_rank,
            lora_alpha=LORA_SCALE * tuning.lora_rank,
            target_modules="|".join(name.replace(".", r"\.") for name in targets),
            fan_in_fan_out=type(layers[targets[0]]).__name__ == "Conv1D",
        )
        peft.inject_adapter_in_model(config, self.body)
        for name, parameter in self.body.named_parameters():
            parameter.requires_grad_(
                "lora_B" in name or ("lora_A" in name and not tuning.lora_freeze_a)
            )


def _logits(answer: Any) -> Tensor:
    scores: Tensor = getattr(answer, "logits", answer)
    return scores


def _tokenizer(base: Base) -> Callable[[Sequence[str]], tuple[Tensor, Tensor]]:
    tokenizer = library("tokenizers").Tokenizer.from_str(base.tokenizer)
    tokenizer.no_padding()
    tokenizer.enable_truncation(base.most_tokens)
    padding = base.config.get("pad_token_id") or 0

    def tokenize(texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        cut = (
            text[: 100 * base.most_tokens] for text in texts
        )  # The rest would be dropped anyway.
        rows = [torch.tensor(tokenizer.encode(text).ids or [padding]) for text in cut]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
        return ids, (torch.arange(ids.shape[1]) < torch.tensor([[len(r)] for r in rows])).long()

    return tokenize
