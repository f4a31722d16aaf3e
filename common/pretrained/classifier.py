"""A classifier made of a pretrained backbone and a new head, optionally with LoRA adapters.

LoRA (Hu et al., 2022) replaces a layer's output W x with

    W x + 2 B A x,   where W is frozen, A has r rows, and B starts at zero.

The server averages A and B separately, and mean(B) mean(A) differs from mean(B A). The two are
equal if A is frozen (FFA-LoRA; Sun et al., 2024).
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import InputError
from .image_inputs import scale_images
from .library_models import build_library_model
from .specs import FineTuningSpec, import_library, one_line_errors
from .text_inputs import build_tokenize

LORA_SCALE = 2
MIN_BUCKET_TOKENS = 12  # Shorter texts gain nothing from a forward pass of their own.
BUCKET_RATIO = 1.5  # The texts in one forward pass differ in length by at most this factor.
# What the libraries call the layers that project attention's queries and values.
LORA_TARGETS = ("query", "value", "q_proj", "v_proj", "q_lin", "v_lin", "q", "v", "qkv", "c_attn")
# transformers' MobileNets pad a convolution's input by these attributes, which peft's layer lacks.
PADDING_ATTRIBUTES = ("kernel_size", "stride", "dilation")


class PretrainedClassifier(nn.Module):
    """A pretrained backbone, `body`, followed by a new linear layer, `head`.

    Its input is a list of texts, a batch of images with values from 0 to 1, or the features that
    the method `features` has computed from either.
    """

    has_constant_buffers = True

    def __init__(self, spec: FineTuningSpec) -> None:
        super().__init__()
        seed = torch.initial_seed()
        self._side = spec.side
        self._base = spec.base
        self._tune = spec.tune
        with one_line_errors("Cannot build the pretrained model"):
            body, self.head_name = build_library_model(spec.base, len(spec.classes))
            self._tokenize = build_tokenize(spec.base) if spec.base.tokenizer else None
            self.body = body.requires_grad_(spec.tune == "all")
            num_features, called_layers = self._remove_original_head()
            # The adapters must start alike, however many random numbers loading the body drew.
            torch.default_generator.manual_seed(seed)
            if spec.tune == "lora":
                self._add_lora(spec, called_layers)
        self.head = nn.Linear(num_features, len(spec.classes))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.train()

    def forward(self, inputs: Tensor | Sequence[str]) -> Tensor:
        """Return the logits for texts, images, or features that were computed earlier."""
        are_features = isinstance(inputs, Tensor) and inputs.ndim == 2
        logits: Tensor = self.head(inputs if are_features else self.features(inputs))
        return logits

    def features(self, inputs: Tensor | Sequence[str]) -> Tensor:
        """Return the backbone's feature vector for each image or text."""
        if isinstance(inputs, Tensor):
            return _output_tensor(self.body(self._preprocess_images(inputs)))
        ids, mask = self.tokenize(inputs)
        # Padding would be most of the work, so each bucket of similar lengths has its own pass.
        lengths, order = mask.sum(1).cpu().sort(stable=True)
        buckets = lengths.clamp(min=MIN_BUCKET_TOKENS).log().div(math.log(BUCKET_RATIO)).ceil()
        bucket_sizes = torch.unique_consecutive(buckets, return_counts=True)[1]
        bucket_rows = torch.split(order, bucket_sizes.tolist())
        max_lengths = lengths[bucket_sizes.cumsum(0) - 1]
        features = [
            self.pooled_features(ids[rows, :length], mask[rows, :length])
            for rows, length in zip(bucket_rows, max_lengths, strict=True)
        ]
        return torch.cat(features)[order.argsort()]

    def tokenize(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the texts' token ids, padded to one length, and the attention mask."""
        assert self._tokenize
        ids, mask = self._tokenize(texts)
        device = next(self.parameters()).device
        return ids.to(device), mask.to(device)

    def pooled_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return one feature vector for each tokenized text: its first token's, or the mean."""
        states = _output_tensor(self.body(input_ids=ids, attention_mask=mask))
        if self._base.pooling == "first":
            return states[:, 0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. BatchNorm, and a backbone that is frozen, stay in eval mode.

        The pretrained weights go with the pretrained statistics, and a site's data has others.
        """
        super().train(mode)
        for module in self.body.modules():
            if self._tune == "head" or hasattr(module, "running_mean"):
                module.training = False
        return self

    def _preprocess_images(self, images: Tensor) -> Tensor:
        """Resize and normalize images as the backbone expects."""
        size = self._side, self._side
        if tuple(images.shape[2:]) != size:
            images = nn.functional.interpolate(images, size, mode="bicubic").clamp(0, 1)
        return scale_images(images, self._base)

    @torch.no_grad()
    def _remove_original_head(self) -> tuple[int, list[str]]:
        """Remove the backbone's last layer, so that the backbone outputs features.

        Returns:
            The number of features, and the names of the layers that a forward pass calls.
        """
        called: list[str] = []
        hooks = [
            layer.register_forward_hook(lambda *_, name=name: called.append(name))
            for name, layer in self.body.named_modules()
        ]
        example: Any = ["a"] if self._tokenize else torch.rand(1, 3, self._side, self._side)
        logits = self.features(example)
        for hook in hooks:
            hook.remove()
        head = self.body.get_submodule(self.head_name)
        self.body.set_submodule(self.head_name, nn.Identity())
        features = self.features(example)
        if features.ndim != 2 or not torch.allclose(head(features), logits, rtol=1e-3, atol=1e-3):
            raise InputError(
                "This pretrained model does not end in one linear layer. Choose another."
            )
        return features.shape[1], called

    def _add_lora(self, spec: FineTuningSpec, called_layers: list[str]) -> None:
        """Add adapters to attention's queries and values, or else to all suitable layers."""
        peft = import_library("peft")
        layers = {name: self.body.get_submodule(name) for name in called_layers}
        # A subclass of Conv2d pads or standardizes in its own way, which an adapter cannot follow.
        suitable = [
            name
            for name, layer in layers.items()
            if isinstance(layer, nn.Linear)
            or (type(layer) is nn.Conv2d and layer.groups == 1)
            or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer, with a transposed weight.
        ]
        if not suitable:
            raise InputError(
                "This pretrained model has no plain convolution or linear layer for LoRA. Use "
                "--tune head or --tune all."
            )
        targets = [name for name in suitable if name.rpartition(".")[2] in LORA_TARGETS] or suitable
        config = peft.LoraConfig(
            r=spec.lora_rank,
            lora_alpha=LORA_SCALE * spec.lora_rank,
            target_modules="|".join(name.replace(".", r"\.") for name in targets),
            fan_in_fan_out=type(layers[targets[0]]).__name__ == "Conv1D",
        )
        peft.inject_adapter_in_model(config, self.body)
        for name in targets:
            if isinstance(layers[name], nn.Conv2d):
                for key in PADDING_ATTRIBUTES:
                    setattr(self.body.get_submodule(name), key, getattr(layers[name], key))
        with torch.no_grad():  # A model that reads any other attribute of a layer fails here.
            self.features(["a"] if self._tokenize else torch.zeros(1, 3, self._side, self._side))
        for name, parameter in self.body.named_parameters():
            is_trained = "lora_B" in name or ("lora_A" in name and not spec.lora_freeze_a)
            parameter.requires_grad_(is_trained)


def _output_tensor(output: Any) -> Tensor:
    """Return the tensor in a backbone's output, which transformers wraps in an object."""
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor
