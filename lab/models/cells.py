"""A column of any type as text, and text as bytes, with no loop over the rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BLOCK_CELLS = 500_000  # that are turned into text at a time


def blocks(table: pa.Table) -> list[pa.RecordBatch]:
    return list(table.to_batches(max(BLOCK_CELLS // table.num_columns, 1)))


def is_numeric(kind: pa.DataType) -> bool:
    return any(
        is_(kind) for is_ in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    )


def as_text(cells: pa.Array) -> pa.Array:
    """A missing cell is empty."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_floating(cells.type):
        return _floats(cells)
    try:
        text = None if pa.types.is_duration(cells.type) else cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # a list, or bytes that are no text
        text = None
    if text is None:
        text = pa.array(["" if c is None else str(c) for c in cells.to_pylist()], pa.string())
    elif pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
        text = pc.replace_substring_regex(text, r"\.0+($|[-+Z])", r"\1")
    return text.fill_null("")


def joined(*parts: pa.Array | str, by: str = "") -> pa.Array:
    return pc.binary_join_element_wise(*parts, by)


def as_bytes(lines: pa.Array) -> bytes:
    one_list = pa.ListArray.from_arrays([0, len(lines)], lines)
    return bytes(pc.binary_join(one_list, "")[0].as_buffer())


def _floats(cells: pa.Array) -> pa.Array:
    """Whole numbers in full: Arrow would write a long identifier as 1.2345678901e+10."""
    numbers = cells.to_numpy(zero_copy_only=False).astype(np.float64)
    text = (pa.array(numbers) if pa.types.is_float16(cells.type) else cells).cast(pa.string())
    if (is_long := (abs(numbers) >= 1e9) & (abs(numbers) < 2**53)).any():
        is_long &= numbers == np.trunc(numbers)
        whole = pa.array(np.where(is_long, numbers, 0).astype(np.int64))
        text = pc.if_else(is_long, whole.cast(pa.string()), text)
    return pc.if_else(np.isnan(numbers), "", text)
