"""What a reader gives: records, parsed batches, and a description of the dataset."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._tensors import Array

FORMATS = ("auto", "lines", "libsvm", "csv", "recordio", "idx")  # by pskv_format
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class Record(NamedTuple):
    """A record as stored, and where it came from."""

    data: bytes
    path: str
    offset: int  # in the file, after decompression
    key: int | None  # from a RecordIO index, or an IDX item's number in its file


@dataclass(frozen=True)
class ReaderInfo:
    """How a reader understands its files."""

    format: str
    num_files: int
    file_bytes: int  # of all files, as stored
    shape: tuple[int, ...] | None  # CSV and IDX: of one row of a batch's values
    dtype: np.dtype[Any] | None  # IDX: of a record as stored
    columns: tuple[str, ...] | None  # CSV with a header: the names of a row's values
    numeric: tuple[bool, ...] | None  # hashed CSV: which of a row's values are not categories
    label_column: str | None
    header: str | None  # as written
    notes: tuple[str, ...]  # on what is left out, such as a title


@dataclass(frozen=True, eq=False)
class Batch:
    """Parsed records, in arrays of their own. What a format lacks is None."""

    size: int
    labels: Array | None  # float32, (size,); (size, n) where RecordIO has several
    weights: Array | None  # float32, (size,)
    ids: Array | None  # uint64. libsvm's qid or MXNet's id: (size,). CSV: (size, id_columns)
    values: Array | None  # float32. CSV and IDX: (size, *shape). libsvm: one for each index
    indices: Array | None  # uint64, shaped like `values`. libsvm: as written. Hashed CSV: hashes
    offsets: Array | None  # libsvm: int64, (size + 1,); row r is offsets[r]:offsets[r + 1]
    data: list[bytes] | None  # lines, or what follows MXNet's record header
    label_names: list[str] | None  # CSV with labels="names"

    def __len__(self) -> int:
        return self.size


def to_info(fields: tuple[Any, ...], hashed: bool) -> ReaderInfo:
    code, num_files, file_bytes, width, columns, label, header, idx_type, shape = fields[:-2]
    notes, numeric = fields[-2:]
    format = FORMATS[code]
    return ReaderInfo(
        format,
        num_files,
        file_bytes,
        {"idx": shape, "csv": (width,)}.get(format),
        np.dtype(_IDX_DTYPES[idx_type]) if idx_type in _IDX_DTYPES else None,
        None if columns is None else tuple(map(_text, columns)),
        tuple(map(bool, numeric or b"")) if hashed and format == "csv" else None,
        None if label is None else _text(label),
        None if header is None else _text(header),
        tuple(_text(notes or b"").splitlines()),
    )


def to_batch(fields: tuple[Any, ...], info: ReaderInfo) -> Batch:
    size, labels, weights, ids, offsets, indices, values, joined = fields
    labels, offsets = _array(labels, np.float32), _array(offsets, np.int64)
    if labels is not None and len(labels) != size:
        labels = labels.reshape(size, -1)
    pieces = None
    if info.format == "libsvm":
        indices, values = indices or bytearray(), values or bytearray()
    elif info.numeric is not None:
        indices, offsets = indices or bytearray(), None
    elif offsets is not None:
        ends, joined = offsets.tolist(), joined or b""
        pieces, offsets = [joined[start:end] for start, end in zip(ends, ends[1:])], None
    if info.shape is None:
        values = _array(values, np.float32)
    else:
        values = np.frombuffer(values or bytearray(), np.float32).reshape(size, *info.shape)
    indices = _array(indices, np.uint64)
    is_csv = info.format == "csv"
    ids = _array(ids, np.uint64)
    return Batch(
        size,
        labels,
        _array(weights, np.float32),
        ids.reshape(size, -1) if is_csv and ids is not None else ids,
        values,
        None if indices is None else indices.reshape(np.shape(values)),
        offsets,
        None if is_csv else pieces,
        list(map(_text, pieces)) if is_csv and pieces else None,
    )


def _array(data: bytearray | None, dtype: type[np.generic]) -> Array | None:
    return None if data is None else np.frombuffer(data, dtype)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
