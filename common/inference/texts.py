"""Classify texts with a fine-tuned pretrained model, and export that model to ONNX.

The texts are the command's arguments, the lines of .txt files, or one column of a table.
"""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..device import choose_device, move_model
from ..errors import InputError
from ..files import user_path
from ..pretrained.classifier import PretrainedClassifier
from ..pretrained.specs import FineTuningSpec
from ..settings import Experiment
from ..tables.feature_encoding import read_texts
from ..tables.reading import TABLE_SUFFIXES
from ..tables.schema import Schema
from ..tables.table import Table
from ..text import pluralize, sanitize
from .export_instructions import text_onnx_instructions
from .onnx_export import ROWS, check_trace, finish_classifier, import_onnx, trace
from .predictions import InferenceRequest, OnnxExport, Predictions, TestSet
from .pretrained_export import build_tokenizer, merge_lora
from .tables import IMAGE_SUFFIXES, read_input_table, read_test_table

BATCH_SIZE = 32
MAX_CAPTION_LENGTH = 80  # how many characters of a text are printed before its classes
# One word with a file extension, such as new.cvs, or one word that starts like a path.
PATH_PATTERN = re.compile(r"\S*\w\.[A-Za-z]\w{1,7}|(~|\.{0,2}|[A-Za-z]:)[/\\]\S+")
TEXT_ADVICE = "If it is a text, add a space at its end."


def predict_texts(
    model: nn.Module, schema: Schema, experiment: Experiment, request: InferenceRequest
) -> Predictions:
    """Classify the texts given to `fedloom predict`: as arguments, in .txt files or in a table."""
    files = find_files(request.inputs)
    if request.columns and not files:
        raise InputError("--columns is for a table, and these are texts. Leave it out.")
    model = move_model(model, choose_device(request.machine))

    if request.columns or any(file.suffix.lower() != ".txt" for file in files):
        table, notes = read_input_table(schema, experiment, request)
        texts = _text_column(table, schema)
        return Predictions.for_rows(
            table,
            schema.classes,
            _classify(model, texts, len(schema.classes)),
            captions=[_shorten(text) for text in texts],
            notes=notes + _empty_text_warnings(table, schema),
        )

    if files:
        texts = [line for file in files for line in read_lines(file)]
    else:
        texts = clean_arguments(request.inputs)
    return Predictions.for_items(
        "text",
        texts,
        schema.classes,
        _classify(model, texts, len(schema.classes)),
        column=schema.columns[0].name,
        captions=[_shorten(text) for text in texts],
    )


def read_test_texts(schema: Schema, experiment: Experiment, request: InferenceRequest) -> TestSet:
    """Read the table of labeled texts that the `test_data` setting names."""
    return read_test_table(schema, experiment, request, find_warnings=_empty_text_warnings)


@torch.no_grad()
def _classify(model: nn.Module, texts: Sequence[str], num_classes: int) -> NDArray[np.float64]:
    """Return the class probabilities of each text."""
    probabilities = np.empty((len(texts), num_classes))
    # A batch of texts with similar lengths needs less padding.
    by_length = np.argsort([len(text) for text in texts], kind="stable")
    for start in range(0, len(texts), BATCH_SIZE):
        rows = by_length[start : start + BATCH_SIZE]
        probabilities[rows] = model([texts[row] for row in rows]).cpu().double().softmax(1)
    return probabilities


def _text_column(table: Table, schema: Schema) -> list[str]:
    return list(read_texts(table, schema.columns[0].name)[:, 0])


def _empty_text_warnings(table: Table, schema: Schema) -> list[str]:
    empty_rows = _text_column(table, schema).count("")
    if not empty_rows:
        return []
    return [
        f"Warning: {schema.columns[0].name} is empty in {pluralize(empty_rows, 'row')}, where the "
        "answer is a guess."
    ]


def _shorten(text: str) -> str:
    """Return a text as one line of at most MAX_CAPTION_LENGTH characters."""
    line = " ".join(text.split())
    return line if len(line) <= MAX_CAPTION_LENGTH else f"{line[: MAX_CAPTION_LENGTH - 3]}..."


def find_files(arguments: Sequence[str]) -> list[Path]:
    """Return the command's arguments as paths if all are files, or an empty list if all are texts.

    An argument that only looks like a file is an error, so that a mistyped name is not classified
    as a text.
    """
    names = [name for name in arguments if _is_existing_path(name) or _looks_like_path(name)]
    for name in names:
        if not _is_existing_path(name):
            raise InputError(f"There is no file {sanitize(name)}. Check its name. {TEXT_ADVICE}")
        if len(names) < len(arguments):
            raise InputError(
                f"{sanitize(name)} is a file or a folder, and other arguments are texts. Give one "
                f"kind at a time. {TEXT_ADVICE}"
            )
        if user_path(name).is_dir() or name.lower().endswith(IMAGE_SUFFIXES):
            raise InputError(
                f"This model reads texts, and {sanitize(name)} is a folder or an image. Give texts "
                f"in quotes, a .txt file or a table. {TEXT_ADVICE}"
            )
    return [user_path(name) for name in names]


def _is_existing_path(argument: str) -> bool:
    if not argument or argument != argument.rstrip():  # A trailing space marks a text.
        return False
    try:
        return user_path(argument).exists()
    except (InputError, OSError):  # A text may be too long for a path, for example.
        return False


def _looks_like_path(argument: str) -> bool:
    has_known_suffix = argument.lower().endswith((*TABLE_SUFFIXES, *IMAGE_SUFFIXES))
    return has_known_suffix or bool(PATH_PATTERN.fullmatch(argument))


def clean_arguments(arguments: Sequence[str]) -> list[str]:
    """Normalize texts from the command line in the same way as the cells of a table."""
    # A shell can pass bytes that are not valid Unicode. Each becomes "?".
    decoded = (argument.encode(errors="replace").decode() for argument in arguments)
    texts = [text.replace("\r\n", "\n").strip() for text in decoded]
    if "" in texts:
        raise InputError(f"Text {texts.index('') + 1} is empty. Write something, or leave it out.")
    return texts


def read_lines(path: Path) -> list[str]:
    """Return the lines that are not empty in a UTF-8 or UTF-16 text file."""
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = re.split(r"[\r\n]", content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    texts = [line.strip() for line in lines if line.strip()]
    if not texts:
        raise InputError(f"{path} has no text. Write one on each line.")
    return texts


class TokenIdClassifier(nn.Module):
    """Wraps a text classifier so that it takes token ids, since ONNX cannot run its tokenizer."""

    def __init__(self, model: PretrainedClassifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the class scores for a padded batch of token ids and its attention mask."""
        scores: Tensor = self.model.head(self.model.pooled_features(ids, mask))
        return scores


def text_onnx(model: nn.Module, tuning: FineTuningSpec, out: Path) -> OnnxExport:
    """Export a text classifier to ONNX, from token ids to the predicted class.

    The tokenizer is stored in the file's metadata. `out` is only quoted in the instructions.
    """
    import_onnx()
    assert isinstance(model, PretrainedClassifier)
    merge_lora(model)
    wrapped = TokenIdClassifier(model).eval()
    tokenizer = build_tokenizer(tuning.base)
    max_tokens = tuning.base.most_tokens

    def padded_batch(*lengths: int) -> dict[str, Tensor]:
        """Return the token ids and attention mask of made-up texts that have these lengths."""
        ends = torch.tensor(lengths).clamp(max=max_tokens)
        mask = torch.arange(int(ends.max())) < ends[:, None]
        ids = torch.arange(mask.numel()).view(mask.shape) % tokenizer.get_vocab_size()
        ids = ids.where(mask, tokenizer.padding["pad_id"])
        return {"input_ids": ids, "attention_mask": mask.long()}

    # The example needs padding, because transformers skips a mask that hides nothing.
    traced = trace(wrapped, padded_batch(7, 4), {0: ROWS, 1: "tokens"})
    check_trace(traced, wrapped, padded_batch(3, max_tokens, 9))
    content = finish_classifier(traced, tuning.classes, {"tokenizer": tokenizer.to_str()})
    inputs = "Its inputs are input_ids and attention_mask: int64, of shape [rows, tokens]."
    return OnnxExport(content, [inputs, *text_onnx_instructions(out)])
