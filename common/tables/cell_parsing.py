"""Parses a column of cells into numbers, words and missing values.

All work is vectorized with Arrow and NumPy, so nothing loops over the rows in Python. A column
takes the first of three paths that applies:

1. It is stored as numbers, as in Parquet or a spreadsheet, and is only converted to float64.
2. It is text with many distinct, plainly written numbers, and Arrow casts it directly.
3. Otherwise each distinct cell is parsed once, by the rules in `cell_syntax`.
"""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..text import sanitize
from .cell_syntax import (
    AMBIGUOUS_NUMBER_PATTERN,
    INFINITY_PATTERN,
    INVISIBLE_CHARACTERS,
    MISSING_MARKERS,
    NUMBER_PATTERNS,
    PLAIN_NUMBER,
    SPREADSHEET_ERROR_PATTERN,
    SYMBOL_PATTERN,
    THOUSANDS_SEPARATORS,
    UNCALCULATED_FORMULA,
    CellRule,
    implied_decimal_marks,
    is_word,
    is_word_except_none,
    normalize_key,
    number_to_text,
)
from .table import MAX_MAGNITUDE, CellError, Column

Float64Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

SAMPLE_SIZE = 300  # The number of cells that are inspected to see what a column is like.
BLANK_CHARACTERS = INVISIBLE_CHARACTERS + "".join(filter(str.isspace, map(chr, range(0x3001))))
COMMON_MISSING_SPELLINGS = sorted(
    {*MISSING_MARKERS, *map(str.upper, MISSING_MARKERS), *map(str.title, MISSING_MARKERS), "NaN"}
)
FULL_WIDTH_TO_ASCII = {chr(ord(char) + 0xFEE0): char for char in "0123456789.,+-"}
DASH_TO_MINUS = {"\u2212": "-", "\u2013": "-"}

POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # All are exact in float64.
FLOAT32_CHUNK = 1 << 15  # The number of values that are widened at once, to fit the CPU cache.


class ColumnParser:
    """Parses the columns of one table file, which are assumed to share a decimal mark.

    Args:
        cells: The file's data rows.
        assume_decimal_point: Whether 1.234 is a decimal if no other number shows what it means.
    """

    def __init__(self, cells: pa.Table, assume_decimal_point: bool) -> None:
        self._cells = cells
        self._assume_decimal_point = assume_decimal_point

    def parse(self, index: int, rule: CellRule) -> Column:
        """Parse the column with this index. Raises CellError if a cell cannot be used."""
        cells = self._cells.column(index)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        numbers = _convert_stored_numbers(cells)
        if numbers is None:
            cells = _cast_to_text(cells)
            if not (rule.as_written or rule.not_missing):
                numbers = _cast_plain_numbers(cells)
        if numbers is None:
            column = self._parse_distinct_cells(cells, rule)
        else:
            no_words = np.broadcast_to(np.int32(-1), len(cells))
            column = Column(numbers + 0.0, no_words, words=())  # Adding 0.0 turns -0.0 into 0.0.
        if rule.missing:
            column.numbers[np.isin(column.numbers, _missing_numbers(rule))] = np.nan
        if max(np.fmax.reduce(column.numbers), -np.fmin.reduce(column.numbers)) > MAX_MAGNITUDE:
            row = int(np.argmax(np.abs(column.numbers) > MAX_MAGNITUDE))
            raise CellError(
                row,
                f"{_excerpt(cells[row])} is infinite or past {MAX_MAGNITUDE:g}. "
                "Correct it, or leave the cell empty.",
            )
        return column

    def _parse_distinct_cells(self, cells: pa.ChunkedArray, rule: CellRule) -> Column:
        """Parse a text column of any content, handling each distinct cell only once."""
        encoded = cells.fill_null("").dictionary_encode().combine_chunks()
        indices = encoded.indices.to_numpy()  # Each row's position in `distinct`.
        distinct = _trim(encoded.dictionary)
        if rule.missing:
            keys = pa.array(list(map(normalize_key, rule.missing)), distinct.type)
            distinct = pc.if_else(pc.is_in(_normalize_keys(distinct), keys), "", distinct)
        if rule.drop_symbols:
            distinct = pc.replace_substring_regex(distinct, SYMBOL_PATTERN, r"\1\2")
        if not distinct.equals(encoded.dictionary):  # Two cells may have become equal.
            encoded = distinct.dictionary_encode()
            distinct = encoded.dictionary
            indices = encoded.indices.to_numpy().take(indices)
        try:
            numbers, is_grouped = self._parse_numbers(distinct)
            if rule.as_written:
                is_kept = is_grouped | np.isin(numbers, _missing_numbers(rule))
                numbers[_is_written_code(distinct, numbers) & ~is_kept] = np.nan
            markers = MISSING_MARKERS.difference(map(normalize_key, rule.not_missing))
            codes, words = _parse_words(distinct, numbers, indices, markers)
        except CellError as error:
            first_row = int(np.argmax(indices == error.row))
            raise CellError(first_row, str(error)) from None
        is_missing = np.isnan(numbers) & (codes < 0)
        is_none = np.zeros(len(distinct), bool)
        if is_missing.any():
            missing_keys = _normalize_keys(distinct.filter(is_missing))
            is_none[is_missing] = np.asarray(pc.equal(missing_keys, "none"))
        return Column(
            (numbers + 0.0).take(indices),
            codes.take(indices),
            words,
            grouped_number_row=_first_row(is_grouped, indices),
            none_row=_first_row(is_none, indices),
        )

    def _parse_numbers(self, text: pa.Array) -> tuple[Float64Array, Mask]:
        """Parse text cells as numbers, and return the numbers and a mask.

        A cell that is not a number gives NaN. The mask marks the ambiguous cells, such as 1,234,
        whose comma or point was read as a thousands separator.
        """
        numbers = np.full(len(text), np.nan)
        is_grouped = np.zeros(len(text), bool)
        if _matches(text, "^[A-Za-z?]|^$").all():  # This is a shortcut for columns of words.
            return numbers, is_grouped
        text = _replace_all(text, FULL_WIDTH_TO_ASCII)
        fits = _match_number_patterns(text)
        ambiguous = _matches(text, AMBIGUOUS_NUMBER_PATTERN)
        if ambiguous.any():
            mark = self._choose_decimal_mark(text, ambiguous, _required_marks(fits))
            fits["," if mark == "." else "."] &= ~ambiguous
            is_grouped = ambiguous & ~_matches(text, f"[{mark}]")
        fits[","] &= ~fits["."]  # The cells that still fit both have the same value either way.
        for decimal_mark, thousands_mark in (".", ","), (",", "."):
            # The replacements are made in order, so thousands marks go before a comma is replaced.
            replacements = dict.fromkeys(thousands_mark + THOUSANDS_SEPARATORS, "") | DASH_TO_MINUS
            if decimal_mark == ",":
                replacements[","] = "."
            digits = _replace_all(text.filter(fits[decimal_mark]), replacements)
            numbers[fits[decimal_mark]] = digits.cast(pa.float64()).to_numpy()
        return numbers, is_grouped

    def _choose_decimal_mark(self, text: pa.Array, ambiguous: Mask, column_marks: set[str]) -> str:
        """Return the decimal mark for ambiguous cells such as 1,234, or raise CellError.

        The column's other numbers decide, and if they show no mark, the rest of the file does.
        """
        marks = column_marks or self._file_marks
        if len(marks) == 1:
            return next(iter(marks))
        has_comma = b"," in buffer_bytes(text.filter(ambiguous))
        if self._assume_decimal_point and not column_marks and not has_comma:
            return "."
        first = int(np.argmax(ambiguous))
        cell = text[first].as_py()
        as_integer = cell.replace(",", "").replace(".", "")
        raise CellError(
            first,
            f"{cell} may mean {as_integer} or a number with three decimals, and the file's other "
            f"numbers do not settle it. Write {as_integer} or {cell}0, and do the same for "
            "similar numbers.",
        )

    @cached_property
    def _file_marks(self) -> set[str]:
        """The decimal marks, point or comma, that the numbers in the file's text columns use.

        Columns with words are skipped, since codes such as IP addresses can look like numbers.
        """
        marks: set[str] = set()
        for cells in self._cells.columns:
            if not is_string_type(cells.type) or any(map(is_word_except_none, _sample(cells))):
                continue
            for chunk in cells.chunks:
                data = buffer_bytes(chunk)
                if b"," in data or (b"." in data and "." not in marks):
                    text = _trim(chunk.drop_null().unique())
                    marks |= _required_marks(_match_number_patterns(text))
        return marks


def _missing_numbers(rule: CellRule) -> list[float]:
    """Return the numbers, such as -999, that a column's settings declare to mean missing."""
    return [float(value) for value in rule.missing if PLAIN_NUMBER.fullmatch(value)]


def _is_written_code(text: pa.Array, numbers: Float64Array) -> Mask:
    """Return a mask of the cells, such as 071 and 310.10, that would lose digits as numbers.

    A final ".0" does not count, since programs add it to whole numbers.
    """
    is_code = _matches(text, r"^[0-9]+(\.[0-9]+)?([eE][0-9]+)?$")
    pairs = zip(text.filter(is_code).to_pylist(), numbers[is_code].tolist(), strict=True)
    is_code[is_code] = [cell.removesuffix(".0") != number_to_text(value) for cell, value in pairs]
    return is_code


def _first_row(is_marked: Mask, indices: NDArray[np.int32]) -> int | None:
    """Return the first row whose value is selected by a mask over the column's distinct values.

    `indices` gives the position of each row's value among the distinct ones.
    """
    return int(np.argmax(is_marked[indices])) if is_marked.any() else None


def _match_number_patterns(text: pa.Array) -> dict[str, Mask]:
    """Return, for each decimal mark, a mask of the cells that are numbers with that mark."""
    return {mark: _matches(text, pattern) for mark, pattern in NUMBER_PATTERNS.items()}


def _required_marks(fits: dict[str, Mask]) -> set[str]:
    """Return the decimal marks (point, comma) without which some cell would not be a number."""
    fits_only_one = fits["."] != fits[","]
    return {mark for mark, mask in fits.items() if (mask & fits_only_one).any()}


def _parse_words(
    distinct: pa.Array, numbers: Float64Array, indices: NDArray[np.int32], markers: frozenset[str]
) -> tuple[NDArray[np.int32], list[str]]:
    """Find the words among a column's distinct cells, merging variants such as "Yes" and "yes".

    Args:
        distinct: The column's distinct cells.
        numbers: The number in each distinct cell, or NaN. A cell that spells out infinity is set
            to infinity here, in place, so that the caller refuses it.
        indices: Each row's position in `distinct`, from which the spellings are counted.
        markers: The texts that stand for a missing value.

    Returns:
        Each distinct cell's index into the words, or -1 if it is no word, and the words.
    """
    codes = np.full(len(numbers), -1, np.int32)
    non_numbers = np.flatnonzero(np.isnan(numbers))
    spellings = distinct.take(non_numbers)
    words = pa.table({"index": non_numbers, "word": spellings, "key": _normalize_keys(spellings)})
    words = words.filter(pc.invert(pc.is_in(words["key"], pa.array(sorted(markers)))))
    if not words.num_rows:
        return codes, []
    positions = words["index"].to_numpy()
    keys = words["key"]
    _refuse_spreadsheet_errors(distinct, positions, keys)

    # Among numbers, "none" is a missing value and "inf" is infinity. Among other words they may be
    # classes. A column with many distinct words certainly has others, so it needs no test.
    is_none = np.asarray(pc.equal(keys, "none"))
    if len(keys) < SAMPLE_SIZE and (is_none | _matches(keys, INFINITY_PATTERN)).all():
        numbers[positions[~is_none]] = np.inf
        if not np.isnan(numbers).all():
            return codes, []

    # After this sort, the first row of each key holds the key's most common spelling.
    words = words.append_column("count", pa.array(np.bincount(indices)[positions]))
    words = words.sort_by([("key", "ascending"), ("count", "descending"), ("word", "ascending")])
    keys = words["key"].combine_chunks()
    starts_key = np.append(True, pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False))
    codes[words["index"].to_numpy()] = np.cumsum(starts_key) - 1
    return codes, words["word"].filter(starts_key).to_pylist()


def _refuse_spreadsheet_errors(
    distinct: pa.Array, positions: NDArray[np.int64], keys: pa.ChunkedArray
) -> None:
    """Raise CellError for a cell that holds a spreadsheet error such as #DIV/0!.

    `keys` are the normalized texts of the cells `distinct[positions]`.
    """
    candidates = np.flatnonzero(np.asarray(pc.starts_with(keys, "#")))
    errors = candidates[_matches(keys.take(candidates), SPREADSHEET_ERROR_PATTERN)]
    if not len(errors):
        return
    first = int(positions[errors[0]])
    if distinct[first].as_py() == UNCALCULATED_FORMULA:
        raise CellError(first, "its formula has no result. Open the file in Excel and save it.")
    raise CellError(
        first,
        f"the spreadsheet has {_excerpt(distinct[first])} here, not a value. "
        "Correct its formula, or leave the cell empty.",
    )


def _normalize_keys(text: pa.Array) -> pa.Array:
    """Normalize the case, spacing and Unicode form of trimmed cells, as `normalize_key` does.

    Plain ASCII cells only need lowercasing.
    """
    needs_python = _matches(text, "[^ -~]|  ")
    keys = pa.array(list(map(normalize_key, text.filter(needs_python).to_pylist())), text.type)
    return pc.replace_with_mask(pc.ascii_lower(text), pa.array(needs_python), keys)


def _convert_stored_numbers(cells: pa.ChunkedArray) -> Float64Array | None:
    """Convert a column of a numeric Arrow type to float64. Return None for any other type."""
    dtype = cells.type
    if pa.types.is_float16(dtype):
        return np.asarray(cells.to_numpy().astype(str), np.float64)
    if pa.types.is_float32(dtype):
        values = cells.to_numpy()
        starts = range(0, len(values), FLOAT32_CHUNK)
        with np.errstate(all="ignore"):
            return np.concatenate(
                [_widen_float32(values[start : start + FLOAT32_CHUNK]) for start in starts]
            )
    if pa.types.is_decimal(dtype):
        cells = cells.cast(pa.string())  # Arrow's direct cast may miss the nearest float.
    elif not (pa.types.is_integer(dtype) or pa.types.is_float64(dtype) or pa.types.is_null(dtype)):
        return None
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy())


def _widen_float32(values: NDArray[np.float32]) -> Float64Array:
    """Convert float32 values to the numbers that a CSV file would hold: 0.1, not 0.100000001.

    Each result is the shortest decimal that rounds to the float32. For common magnitudes it is
    found by rounding, which is far faster than printing and parsing each value.
    """
    result = values.astype(np.float64)
    magnitude = np.abs(result)
    is_common = (magnitude >= 1e-4) & (magnitude < 1e6)
    decimals = 5 - np.floor(np.log10(np.where(is_common, magnitude, 1))).astype(np.intp)
    pending = np.flatnonzero(is_common)
    # Rounding to six significant digits also finds any shorter decimal, and nine always suffice.
    for extra_digits in range(4):
        scale = POWERS_OF_TEN.take(decimals.take(pending) + extra_digits)
        rounded = np.rint(result.take(pending) * scale) / scale
        round_trips = rounded.astype(np.float32) == values.take(pending)
        result[pending[round_trips]] = rounded[round_trips]
        pending = pending[~round_trips]
    is_extreme = ~is_common & (magnitude > 0)
    if is_extreme.any():
        printed = pa.array(values[is_extreme]).cast(pa.string())
        result[is_extreme] = printed.cast(pa.float64()).to_numpy()
    return result


def _cast_plain_numbers(cells: pa.ChunkedArray) -> Float64Array | None:
    """Cast a text column of many distinct, plainly written numbers directly to float64.

    This is the fast path for large files. It returns None if the column needs the full rules.
    """
    sample = _sample(cells)
    if len(sample) < SAMPLE_SIZE // 2 or any(map(is_word, sample)):
        return None
    marks = set().union(*map(implied_decimal_marks, sample))
    if marks != {"."} and any(b"." in buffer_bytes(chunk) for chunk in cells.chunks):
        return None  # The points may separate thousands.
    if any(cell != cell.strip() for cell in sample):
        cells = pc.ascii_trim_whitespace(cells)
    if marks == {","}:
        cells = pc.replace_substring(cells, ",", ".")
    missing_spellings = pa.array(COMMON_MISSING_SPELLINGS)
    numbers = np.empty(len(cells))
    start = 0
    has_missing = False  # A failed cast is slow, so after one, missing cells are always removed.
    for chunk in cells.chunks:
        values = None if has_missing else _try_cast(chunk)
        if values is None:
            has_missing = True
            values = _try_cast(pc.if_else(pc.is_in(chunk, missing_spellings), None, chunk))
        if values is None:
            return None
        numbers[start : start + len(values)] = values
        start += len(values)
    return numbers


def _try_cast(text: pa.Array) -> Float64Array | None:
    """Cast text to float64 with NaN for each null, or return None if a cell is not a number."""
    try:
        numbers = np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None
    # Arrow also accepts words such as "nan(1)", which must not become missing values.
    return numbers if np.count_nonzero(np.isnan(numbers)) == text.null_count else None


def _sample(cells: pa.ChunkedArray) -> set[str]:
    """Return the distinct cells from three places in a column, since the file may be sorted."""
    starts = {len(cells) * third // 3 for third in range(3)}
    slices = (cells.slice(start, SAMPLE_SIZE // 3) for start in starts)
    return {cell for each in slices for cell in each.drop_null().to_pylist()}


def _cast_to_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert dates, times and booleans to text. Raise CellError for types such as lists."""
    if is_string_type(cells.type):
        return cells
    try:
        if pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
            text = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
            return pc.replace_substring_regex(text, " 00:00:00$", "")
        if not pa.types.is_duration(cells.type):  # A duration would be a number without its unit.
            return cells.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    advice = "Convert the column, or leave it out."
    held = str(cells.type)
    if pa.types.is_nested(cells.type):
        held = "lists or objects"
        advice += " For chats, use --chat with --pretrained."
    row = int(np.argmax(cells.is_valid().to_numpy()))
    raise CellError(row, f"it holds {held}, not numbers or words. {advice}")


def is_string_type(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is `string` or `large_string`."""
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def buffer_bytes(text: pa.Array) -> bytes:
    """Return the raw bytes behind an Arrow string array, for a fast search of all its cells.

    The buffer may also hold text from outside the array, so a search can only prove absence.
    """
    buffer = text.buffers()[2]
    return b"" if buffer is None else bytes(buffer.to_pybytes())


def _trim(text: pa.Array) -> pa.Array:
    """Strip blanks from each cell, and quotes that follow a space, as in the row `1, "a"`."""
    if b' "' in buffer_bytes(text):
        text = pc.replace_substring_regex(text, '^ +"([^"]*)" *$', r"\1")
    return pc.utf8_trim(text, BLANK_CHARACTERS)


def _replace_all(text: pa.Array, replacements: dict[str, str]) -> pa.Array:
    """Apply the replacements to every cell in order, skipping those that cannot match."""
    data = buffer_bytes(text)
    for old, new in replacements.items():
        encoded = old.encode()
        if encoded[:1] in data and encoded in data:  # Searching for one byte is much faster.
            text = pc.replace_substring(text, old, new)
    return text


def _matches(text: pa.Array, pattern: str) -> Mask:
    """Return a mask of the cells in which a regular expression finds a match."""
    return np.array(pc.match_substring_regex(text, pattern), bool)


def _excerpt(cell: pa.Scalar) -> str:
    """Return the start of a cell's text, safe to quote in an error message."""
    return sanitize(str(cell.as_py()).strip(), 40)
