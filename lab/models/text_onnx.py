"""A text classifier as ONNX, from the tokens to the answer. Its metadata has the tokeniser."""

import torch
from torch import Tensor, nn

from ...common.pretrained.classifier import Classifier
from ...common.pretrained.libraries import quiet
from ..reports.stored import Stored
from ..reports.tuned import tuned_model
from .merging import merge_lora
from .onnx_graph import ROWS, import_onnx
from .preparation import tokenizer_of
from .tracing import check_answers, trace, with_answers


class FromTokens(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        scores: Tensor = self.model.head(self.model.pooled(ids, mask))
        return scores


def text_onnx(stored: Stored) -> bytes:
    import_onnx()
    assert stored.tuning
    base, classifier = stored.tuning.base, tuned_model(stored)
    merge_lora(classifier)
    model, tokenizer = FromTokens(classifier).eval(), tokenizer_of(base)

    def example(*lengths: int) -> dict[str, Tensor]:
        """With padding: transformers leaves out a mask that hides nothing."""
        ends = torch.tensor(lengths).clamp(max=base.most_tokens)
        mask = torch.arange(int(ends.max())) < ends[:, None]
        ids = torch.arange(mask.numel()).view(mask.shape) % tokenizer.get_vocab_size()
        ids = ids.where(mask, tokenizer.padding["pad_id"])
        return {"input_ids": ids, "attention_mask": mask.long()}

    with quiet():
        traced, _ = trace(model, example(7, 4), {0: ROWS, 1: "tokens"})
        check_answers(traced, model, example(3, base.most_tokens, 9))
    return with_answers(traced, stored.tuning.classes, {"tokenizer": tokenizer.to_str()})
