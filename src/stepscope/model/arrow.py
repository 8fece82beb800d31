"""Columns as Arrow arrays, built from buffers: `pyarrow.array` would import pandas, which takes longer than a query."""

import numpy as np
import pyarrow as pa

from stepscope.model.answer import Table, Unit
from stepscope.model.arrays import Array, Mask
from stepscope.model.texts import Texts


def _validity(unknown: Mask | None) -> pa.Buffer | None:
    return pa.py_buffer(np.packbits(~unknown, bitorder="little")) if unknown is not None and unknown.any() else None


def from_numbers(column: Array, unknown: Mask | None = None) -> pa.Array:
    data = np.packbits(column, bitorder="little") if column.dtype == bool else np.ascontiguousarray(column)
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(column.dtype), len(column), [_validity(unknown), pa.py_buffer(data)]
    )


def from_texts(texts: Texts, unknown: Mask | None = None) -> pa.Array:
    buffers = [_validity(unknown), pa.py_buffer(texts.offsets), pa.py_buffer(texts.data)]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def to_arrow(table: Table) -> pa.Table:
    """Each field's metadata carries its unit and description."""
    if table.arrow is not None:
        return table.arrow
    arrays, fields = [], []
    dtypes: dict[Unit, type] = {"share": np.float64, "number": np.float64, "flag": np.bool_}
    for column in table.schema.columns:
        values = table.columns[column.name]
        if column.unit in ("ns", "bytes", "count", "id"):  # Python's integers have no limit, and Arrow's have
            values = [value if value is not None and -(2**63) <= value < 2**63 else None for value in values]
        unknown = np.array([value is None for value in values], bool)
        if column.unit in ("text", "json"):
            array = from_texts(Texts.of(value or "" for value in values), unknown)
        else:
            array = from_numbers(np.array([value or 0 for value in values], dtypes.get(column.unit, np.int64)), unknown)
        arrays.append(array)
        fields.append(
            pa.field(column.name, array.type, metadata={"unit": column.unit, "description": column.description})
        )
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))
