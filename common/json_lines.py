"""Read a JSON Lines file, in which each line is one JSON object. Chats and tables both use this."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import InputError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE_LENGTH = 16_000_000  # In characters.


def read_json_lines(path: Path, **options: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the object of each line that is not blank. The first line is line 1.

    The file may be in UTF-8 or, as Windows PowerShell writes it, in UTF-16 with a byte order mark.
    `options` are passed to `json.loads`.

    Raises:
        InputError: If the file cannot be read. A bad line is named by file and number.
    """
    try:
        with path.open("rb") as binary:
            is_utf16 = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8"
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE_LENGTH + 1), "")
            for number, line in enumerate(lines, 1):
                # Files that were joined with cat may have a byte order mark before any line.
                if line.strip("\ufeff \t\n"):
                    yield number, _parse(line, path, number, options)
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def line_error(path: Path, number: int, problem: str) -> InputError:
    """Return the error for a line of a file. `problem` ends with a sentence on what to do."""
    return InputError(f"{path}, line {number}: {problem}")


def _parse(line: str, path: Path, number: int, options: dict[str, Any]) -> dict[str, Any]:
    """Parse one line of a JSON Lines file, and check that it holds an object."""
    advice = "Write one JSON object on each line."
    if len(line) > MAX_LINE_LENGTH:
        raise line_error(path, number, f"it has over {MAX_LINE_LENGTH:,} characters. {advice}")
    line = line.lstrip("\ufeff").rstrip()
    if line.lstrip().startswith("["):
        raise line_error(path, number, f"it is not an object, but begins a JSON array. {advice}")
    try:
        line.encode()
        value = json.loads(line, **options)
    except UnicodeEncodeError:
        raise line_error(path, number, "it is not UTF-8. Save the file in that encoding.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise line_error(path, number, f"it is not valid JSON ({cause}). {advice}") from None
    except (RecursionError, ValueError):
        raise line_error(path, number, f"it has a value that is too large. {advice}") from None
    if not isinstance(value, dict):
        raise line_error(path, number, f"it is not an object in braces. {advice}")
    return value
