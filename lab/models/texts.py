"""The texts that `predict` is given: as arguments, or as the lines of a file."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import InputError
from ...common.files import user_path
from ...common.tables.reading import SUFFIXES
from ...common.text import plain
from .rows import PICTURES

# One word with an ending, as in new.cvs, or one that begins as a path does.
PATH = re.compile(r"\S*\w\.[A-Za-z]\w{1,7}|(~|\.{0,2}|[A-Za-z]:)[/\\]\S+")
AS_TEXT = "If it is a text, add a space at its end."


def files_among(words: Sequence[str]) -> list[Path]:
    """All of them, or none if they are texts. A mistyped name must not get an answer as a text."""
    names = [word for word in words if _exists(word) or _is_like_a_file(word)]
    for name in names:
        if not _exists(name):
            raise InputError(f"There is no file {plain(name)}. Check its name. {AS_TEXT}")
        if len(names) < len(words):
            raise InputError(
                f"{plain(name)} is a file or a folder, and other arguments are texts. Give one "
                f"kind at a time. {AS_TEXT}"
            )
        if user_path(name).is_dir() or name.lower().endswith(tuple(PICTURES)):
            raise InputError(
                f"This model reads texts, and {plain(name)} is a folder or an image. Give texts in "
                f"quotes, a .txt file or a table. {AS_TEXT}"
            )
    return [*map(user_path, names)]


def typed(words: Sequence[str]) -> list[str]:
    """As a table's cells are read. A shell may pass on bytes that are no text."""
    texts = [w.encode(errors="replace").decode().replace("\r\n", "\n").strip() for w in words]
    if "" in texts:
        raise InputError(f"Text {texts.index('') + 1} is empty. Write something, or leave it out.")
    return texts


def lines_in(path: Path) -> list[str]:
    """Those that are not empty."""
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = re.split(r"[\r\n]", content.decode("utf-16" if is_wide else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    if not (texts := [text for line in lines if (text := line.strip())]):
        raise InputError(f"{path} has no text. Write one on each line.")
    return texts


def _exists(word: str) -> bool:
    try:
        return word == word.rstrip() != "" and user_path(word).exists()
    except (InputError, OSError):  # It is too long for a path, for one.
        return False


def _is_like_a_file(word: str) -> bool:
    return word.lower().endswith((*SUFFIXES, *PICTURES)) or bool(PATH.fullmatch(word))
