"""Reading a Parquet file."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from ..errors import InputError
from ..text import plain
from .grid import make_table
from .header import Row
from .table import Table, check_size

PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # An index with a name is a column like any.


def read_parquet(path: Path) -> Table:
    with pa.OSFile(bytes(path)) as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            names = parquet.schema_arrow.names
            kept = [index for index, name in enumerate(names) if not PANDAS_INDEX.fullmatch(name)]
            check_size(path, parquet.metadata.num_rows, len(kept))
            cells = parquet.read().select(kept).replace_schema_metadata()
            cells.validate(full=True)  # Reading alone lets text pass that is not UTF-8.
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path.name} cannot be read as Parquet ({plain(str(error), 80)}). Write it again."
            ) from None
    for index, field in enumerate(cells.schema):
        if pa.types.is_string_view(field.type):  # Few of Arrow's functions take it.
            cells = cells.set_column(index, field.name, cells[index].cast(pa.large_string()))
    header = Row(0, cells.column_names)
    return make_table(
        path, cells, header, (), lambda row: row + 1, point_is_usual=True, is_typed=True
    )
