"""Turning a column of cells into numbers and words, with no loop over its rows."""

import datetime
from collections import Counter, defaultdict
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..text import plain
from .spelling import AMBIGUOUS, EXCEL_ERROR, GAPS, INFINITE, MISSING, NUMBER, marks_shown
from .table import MAX_MAGNITUDE, BadCell, Column, fold

SAMPLE = 300  # cells that choose the quickest way through a column; they never change its values
Numbers = NDArray[np.float64]


class Values:
    """The columns of one file, which share a decimal mark."""

    def __init__(self, cells: pa.Table, point_is_usual: bool) -> None:
        """Where the point is usual, 1.234 needs no other number to show what it means."""
        self.cells, self.point_is_usual = cells, point_is_usual

    def column(self, index: int) -> Column:
        cells = self.cells.column(index)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if (numbers := _stored_numbers(cells)) is None:
            cells = _as_text(cells)
            numbers = _plain_numbers(cells)
        if numbers is None:
            column = self._mixed(cells)
        else:
            column = Column(numbers + 0.0, np.full(len(cells), -1, np.int32), ())  # -0.0 + 0 is 0
        found = column.numbers
        if max(np.fmax.reduce(found), -np.fmin.reduce(found)) > MAX_MAGNITUDE:
            row = int(np.argmax(np.abs(found) > MAX_MAGNITUDE))
            raise BadCell(
                row,
                f"{_quoted(cells[row])} is infinite or past {MAX_MAGNITUDE:g}. "
                "Correct it, or leave the cell empty.",
            )
        return column

    def _mixed(self, cells: pa.ChunkedArray) -> Column:
        """Read each distinct cell once."""
        encoded = cells.fill_null("").dictionary_encode().combine_chunks()
        indices = encoded.indices.to_numpy()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        try:
            numbers = self._numbers(distinct)
            codes, words = _words(distinct, numbers, indices)
        except BadCell as bad:
            raise BadCell(int(np.argmax(indices == bad.row)), str(bad)) from None
        return Column((numbers + 0.0).take(indices), codes.take(indices), words)

    def _numbers(self, text: pa.Array) -> Numbers:
        fits = {mark: _matches(text, pattern) for mark, pattern in NUMBER.items()}
        if (doubtful := _matches(text, AMBIGUOUS)).any():
            shown = {mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()}
            for mark in {".", ","} - {self._decimal_mark(text, doubtful, shown)}:
                fits[mark] &= ~doubtful
        fits[","] &= ~fits["."]
        numbers = np.full(len(text), np.nan)
        for mark, other in ".,", ",.":
            digits = text.filter(fits[mark])
            changes = {mark: ".", "\u2212": "-", "\u2013": "-"}
            present = _bytes(digits)
            for old, new in (dict.fromkeys(other + GAPS, "") | changes).items():
                if old != new and old.encode() in present:
                    digits = pc.replace_substring(digits, old, new)
            numbers[fits[mark]] = digits.cast(pa.float64()).to_numpy()
        return numbers

    def _decimal_mark(self, text: pa.Array, doubtful: NDArray[np.bool_], shown: set[str]) -> str:
        """The column's other numbers say what 1,234 means, or else those of the whole file."""
        if len(shown) == 1:
            return min(shown)
        if not shown:
            if len(self._marks) == 1:
                return min(self._marks)
            if self.point_is_usual and b"," not in _bytes(text.filter(doubtful)):
                return "."
        first = int(np.argmax(doubtful))
        cell = text[first].as_py()
        whole = cell.replace(",", "").replace(".", "")
        raise BadCell(
            first,
            f"{cell} may mean {whole} or a number with three decimals, and the file's other "
            f"numbers do not settle it. Write {whole} or {cell}0, and its like the same way.",
        )

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that any cell of the file proves."""
        marks: set[str] = set()
        for cells in self.cells.columns:
            for chunk in cells.chunks if _is_text(cells.type) else ():
                present = _bytes(chunk)
                for mark, other in ".,", ",.":
                    if mark in marks or not (b"." in present or b"," in present):
                        continue
                    if mark.encode() not in present:  # Only 1.234.567 could still prove it.
                        twice = pc.greater(pc.count_substring(chunk, other), 1)
                        text = pc.utf8_trim_whitespace(chunk.filter(twice))
                    else:
                        text = pc.utf8_trim_whitespace(chunk.drop_null())
                    if (_matches(text, NUMBER[mark]) & ~_matches(text, NUMBER[other])).any():
                        marks.add(mark)
        return marks


def _words(
    distinct: pa.Array, numbers: Numbers, indices: NDArray[np.int32]
) -> tuple[NDArray[np.int32], list[str]]:
    """The code of each distinct cell, and the words. A written infinity goes into `numbers`."""
    others = np.flatnonzero(np.isnan(numbers))
    spellings = distinct.take(others).to_pylist()
    keys = list(map(fold, spellings))
    kept = set(keys) - MISSING
    if errors := {key for key in kept if key[0] == "#" and EXCEL_ERROR.fullmatch(key)}:
        first = next(int(index) for index, key in zip(others, keys, strict=True) if key in errors)
        raise BadCell(
            first,
            f"{_quoted(distinct[first])} is a spreadsheet's error. "
            "Correct its formula, or leave the cell empty.",
        )
    # Among other words, "none" and "inf" may be classes.
    if len(others) < len(numbers) and kept == {"none"}:
        kept = set()
    if all(key == "none" or INFINITE.fullmatch(key) for key in kept):
        numbers[others[[key in kept and key != "none" for key in keys]]] = np.inf
    code_of = {key: code for code, key in enumerate(sorted(kept))}
    codes = np.full(len(numbers), -1, np.int32)
    codes[others] = [code_of.get(key, -1) for key in keys]

    spelling_of = dict(zip(keys, spellings, strict=True))
    if rivals := {
        key for key, word in zip(keys, spellings, strict=True) if spelling_of[key] != word
    }:
        counts = np.bincount(indices, minlength=len(numbers))
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for index, key, word in zip(others, keys, spellings, strict=True):
            if key in rivals:
                tallies[key][word] += int(counts[index])
        for key, tally in tallies.items():
            spelling_of[key] = min((-times, word) for word, times in tally.items())[1]
    return codes, [spelling_of[key] for key in code_of]


def _stored_numbers(cells: pa.ChunkedArray) -> Numbers | None:
    kind = cells.type
    if pa.types.is_float16(kind):
        return np.asarray(cells.to_numpy().astype(str), np.float64)
    if pa.types.is_float32(kind) or pa.types.is_decimal(kind):
        cells = cells.cast(pa.string())  # A float32 of 0.1 is to give 0.1, as its CSV does.
    elif not (pa.types.is_integer(kind) or pa.types.is_float64(kind) or pa.types.is_null(kind)):
        return None
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy())


def _plain_numbers(cells: pa.ChunkedArray) -> Numbers | None:
    """The quick way through many different numbers, all plainly written. None if they are not."""
    sample = set(cells.slice(0, SAMPLE).drop_null().to_pylist())
    gaps = [cell for cell in sample if fold(cell) in MISSING]
    if len(sample) < SAMPLE // 2:
        return None
    shown = set().union(*map(marks_shown, sample))
    if gaps:
        cells = pc.if_else(pc.is_in(cells, pa.array(gaps, cells.type)), None, cells)
    if shown != {"."} and any(b"." in _bytes(chunk) for chunk in cells.chunks):
        return None
    if shown == {","}:
        cells = pc.replace_substring(cells, ",", ".")
    try:
        numbers = np.asarray(cells.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        return None
    # Arrow also takes the likes of "nan(1)" for a number.
    return numbers if np.count_nonzero(np.isnan(numbers)) == cells.null_count else None


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if _is_text(cells.type):
        return cells
    try:
        if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
            text = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
            return pc.replace_substring_regex(text, f" {datetime.time()}$", "")
        if not pa.types.is_duration(cells.type):  # Its count would hide its unit.
            return cells.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    raise BadCell(
        0, f"it holds {cells.type}, not numbers or words. Convert the column, or leave it out."
    )


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _bytes(text: pa.Array) -> bytes:
    """All the text at once, and perhaps more: what is not in it is in no cell."""
    return b"" if (buffer := text.buffers()[2]) is None else bytes(buffer.to_pybytes())


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False))


def _quoted(cell: pa.Scalar) -> str:
    return plain(str(cell.as_py()).strip(), 40)
