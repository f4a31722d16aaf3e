"""Turning a column of cells into numbers and words, with no loop over its rows."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..text import plain
from .singles import widen
from .spelling import (
    AMBIGUOUS,
    EXCEL_ERROR,
    GAPS,
    INFINITE,
    MISSING,
    NOT_CALCULATED,
    NUMBER,
    is_word,
    marks_shown,
)
from .table import INVISIBLE, MAX_MAGNITUDE, BadCell, Column, fold

SAMPLE = 300  # how many cells show what a column is like
BLANKS = INVISIBLE + "".join(filter(str.isspace, map(chr, range(0x3001))))
USUAL_MISSING = sorted({*MISSING, *map(str.upper, MISSING), *map(str.title, MISSING), "NaN"})
FULL_WIDTH = {chr(ord(char) + 0xFEE0): char for char in "0123456789.,+-"}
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
            # -0.0 + 0 is 0
            column = Column(numbers + 0.0, np.broadcast_to(np.int32(-1), len(cells)), ())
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
        distinct = _trimmed(encoded.dictionary)
        if not distinct.equals(encoded.dictionary):
            encoded = distinct.dictionary_encode()
            distinct, indices = encoded.dictionary, encoded.indices.to_numpy().take(indices)
        try:
            numbers = self._numbers(distinct)
            codes, words = _words(distinct, numbers, indices)
        except BadCell as bad:
            raise BadCell(int(np.argmax(indices == bad.row)), str(bad)) from None
        return Column((numbers + 0.0).take(indices), codes.take(indices), words)

    def _numbers(self, text: pa.Array) -> Numbers:
        numbers = np.full(len(text), np.nan)
        if _matches(text, "^[A-Za-z?]|^$").all():
            return numbers
        text = _replaced(text, FULL_WIDTH)
        fits = {mark: _matches(text, pattern) for mark, pattern in NUMBER.items()}
        if (doubtful := _matches(text, AMBIGUOUS)).any():
            shown = _proved(fits)
            for mark in {".", ","} - {self._decimal_mark(text, doubtful, shown)}:
                fits[mark] &= ~doubtful
        fits[","] &= ~fits["."]
        for mark, other in ".,", ",.":
            changes = dict.fromkeys(other + GAPS, "") | {",": "." if mark == "," else ""}
            digits = _replaced(text.filter(fits[mark]), changes | {"\u2212": "-", "\u2013": "-"})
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
        """The decimal marks that the file's columns of numbers prove. Codes prove nothing."""
        marks: set[str] = set()
        for cells in self.cells.columns:
            if not _is_text(cells.type):
                continue
            if any(is_word(cell) and fold(cell) != "none" for cell in _sample(cells)):
                continue
            for chunk in cells.chunks:
                present = _bytes(chunk)
                if b"," in present or (b"." in present and "." not in marks):
                    text = _trimmed(chunk.drop_null().unique())
                    marks |= _proved({mark: _matches(text, NUMBER[mark]) for mark in NUMBER})
        return marks


def _proved(fits: dict[str, NDArray[np.bool_]]) -> set[str]:
    """The marks without which some cell is no number."""
    return {mark for mark in fits if (fits[mark] & (fits["."] != fits[","])).any()}


def _words(
    distinct: pa.Array, numbers: Numbers, indices: NDArray[np.int32]
) -> tuple[NDArray[np.int32], list[str]]:
    """The code of each distinct cell, and the words. A written infinity goes into `numbers`."""
    codes = np.full(len(numbers), -1, np.int32)
    others = np.flatnonzero(np.isnan(numbers))
    spellings = distinct.take(others)
    found = pa.table({"index": others, "word": spellings, "key": _folded(spellings)})
    found = found.filter(pc.invert(pc.is_in(found["key"], pa.array(sorted(MISSING)))))
    if not found.num_rows:
        return codes, []
    others, keys = found["index"].to_numpy(), found["key"]
    marked = np.flatnonzero(np.asarray(pc.starts_with(keys, "#")))
    if len(errors := marked[_matches(keys.take(marked), f"^{EXCEL_ERROR.pattern}$")]):
        first = int(others[errors[0]])
        if distinct[first].as_py() == NOT_CALCULATED:
            raise BadCell(first, "its formula has no result. Open the file in Excel and save it.")
        raise BadCell(
            first,
            f"the spreadsheet has {_quoted(distinct[first])} here, not a value. "
            "Correct its formula, or leave the cell empty.",
        )
    # Among other words, "none" and "inf" may be classes. Many spellings show that there are some.
    none = np.asarray(pc.equal(keys, "none"))
    if len(keys) < SAMPLE and (none | _matches(keys, f"^{INFINITE.pattern}$")).all():
        numbers[others[~none]] = np.inf
        if not np.isnan(numbers).all():
            return codes, []

    found = found.append_column("times", pa.array(np.bincount(indices)[others]))
    found = found.sort_by([("key", "ascending"), ("times", "descending"), ("word", "ascending")])
    keys = found["key"].combine_chunks()
    leads = np.append(True, pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False))
    codes[found["index"].to_numpy()] = np.cumsum(leads) - 1
    return codes, found["word"].filter(leads).to_pylist()


def _folded(text: pa.Array) -> pa.Array:
    """`fold` of each trimmed cell. Most need no more than lower case."""
    odd = _matches(text, "[^ -~]|  ")
    keys = pa.array(list(map(fold, text.filter(odd).to_pylist())), text.type)
    return pc.replace_with_mask(pc.ascii_lower(text), pa.array(odd), keys)


def _stored_numbers(cells: pa.ChunkedArray) -> Numbers | None:
    kind = cells.type
    if pa.types.is_float16(kind):
        return np.asarray(cells.to_numpy().astype(str), np.float64)
    if pa.types.is_float32(kind):
        return widen(cells.to_numpy())
    if pa.types.is_decimal(kind):
        cells = cells.cast(pa.string())  # Arrow's direct cast may miss the nearest float.
    elif not (pa.types.is_integer(kind) or pa.types.is_float64(kind) or pa.types.is_null(kind)):
        return None
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy())


def _plain_numbers(cells: pa.ChunkedArray) -> Numbers | None:
    """The quick way through many different numbers, all plainly written. None if they are not."""
    sample = _sample(cells)
    if len(sample) < SAMPLE // 2 or any(map(is_word, sample)):
        return None
    shown = set().union(*map(marks_shown, sample))
    if shown != {"."} and any(b"." in _bytes(chunk) for chunk in cells.chunks):
        return None
    if any(cell != cell.strip() for cell in sample):
        cells = pc.ascii_trim_whitespace(cells)
    if shown == {","}:
        cells = pa.chunked_array(map(_with_points, cells.chunks))
    numbers = np.empty(len(cells))
    end, gaps = 0, False
    for chunk in cells.chunks:
        part = None if gaps else _cast(chunk)
        if part is None:
            gaps = True
            part = _cast(pc.if_else(pc.is_in(chunk, pa.array(USUAL_MISSING)), None, chunk))
        if part is None:
            return None
        numbers[end : (end := end + len(part))] = part
    return numbers


def _with_points(text: pa.Array) -> pa.Array:
    """A point for each comma. No cell changes its length, so one pass over the bytes does it."""
    data = pa.py_buffer(_bytes(text).replace(b",", b"."))
    return pa.Array.from_buffers(text.type, len(text), [*text.buffers()[:2], data], -1, text.offset)


def _cast(text: pa.Array) -> Numbers | None:
    try:
        numbers = np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None
    # Arrow also takes the likes of "nan(1)" for a number.
    return numbers if np.count_nonzero(np.isnan(numbers)) == text.null_count else None


def _sample(cells: pa.ChunkedArray) -> set[str]:
    """The distinct cells of a few stretches, as a file may be sorted."""
    starts = {len(cells) * part // 3 for part in range(3)}
    return {cell for at in starts for cell in cells.slice(at, SAMPLE // 3).drop_null().to_pylist()}


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if _is_text(cells.type):
        return cells
    try:
        if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
            text = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
            return pc.replace_substring_regex(text, " 00:00:00$", "")
        if not pa.types.is_duration(cells.type):  # Its count would hide its unit.
            return cells.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    raise BadCell(
        0, f"it holds {cells.type}, not numbers or words. Convert the column, or leave it out."
    )


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _trimmed(text: pa.Array) -> pa.Array:
    """Without blanks around it, and without the quotes that the space in `1, "a"` has hidden."""
    if b' "' in _bytes(text):
        text = pc.replace_substring_regex(text, '^ +"([^"]*)" *$', r"\1")
    return pc.utf8_trim(text, BLANKS)


def _replaced(text: pa.Array, changes: dict[str, str]) -> pa.Array:
    present = _bytes(text)
    for old, new in changes.items():
        if old.encode()[:1] in present and old.encode() in present:
            text = pc.replace_substring(text, old, new)
    return text


def _bytes(text: pa.Array) -> bytes:
    """All the text at once, and perhaps more: what is not in it is in no cell."""
    return b"" if (buffer := text.buffers()[2]) is None else bytes(buffer.to_pybytes())


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(text, pattern), bool)


def _quoted(cell: pa.Scalar) -> str:
    return plain(str(cell.as_py()).strip(), 40)
