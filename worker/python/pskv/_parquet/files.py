"""A dataset's files: their footers, and their row groups as arrays."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import parquet

from .._errors import DataError, Error, SystemCallError
from . import rows
from .listing import Listing, partition_of
from .schema import Choices, Sources
from .values import Column


class File(NamedTuple):
    path: str
    size: int
    sources: Sources
    partition: dict[str, Any]  # Arrow's scalars, of the columns that only its path has


class Group(NamedTuple):
    file: File
    number: int
    num_rows: int


class Files:
    """It holds no open file, so it can be pickled, and used after a fork."""

    def __init__(self, listing: Listing, choices: Choices) -> None:
        paths = [path for path in listing.files if os.path.getsize(path)]
        if not paths:
            raise DataError(
                f"{listing.files[0]} has no bytes, so it is not Parquet: write it again"
            )
        _check_omissions(listing)
        self.groups: list[Group] = []
        files: list[File] = []
        seen: list[tuple[Any, Sources]] = []  # so that files of one schema share their sources
        for path, partition in zip(paths, _partitions(paths)):
            with _reading(path), _open(path) as source:
                size, footer = source.size(), parquet.ParquetFile(source)
            schema = footer.schema_arrow
            partition = {name: each for name, each in partition.items() if name not in schema.names}
            fields = [*schema, *(pa.field(name, each.type) for name, each in partition.items())]
            if not seen or seen[-1][0] != fields:
                seen.append((fields, choices.sources(fields, path)))
            files.append(File(path, size, seen[-1][1], partition))
            counts = (footer.metadata.row_group(n).num_rows for n in range(footer.num_row_groups))
            self.groups += [Group(files[-1], n, count) for n, count in enumerate(counts) if count]
        # Writers give files without rows any types at all.
        deciding = [group.file for group in self.groups] or files
        forms = choices.forms({file.path: file.sources for file in deciding})
        self._columns = [Column(name, forms[name], choices.fills.get(name)) for name in forms]

    def read(self, groups: list[Group]) -> Iterator[tuple[rows.Rows, int]]:
        """The chosen columns of each group, and about how many bytes they take."""
        footers = functools.lru_cache(8)(_footer)
        for group in groups:
            with _reading(group.file.path):
                yield self._read(group, footers(group.file.path))

    def _read(self, group: Group, footer: Any) -> tuple[rows.Rows, int]:
        file = group.file
        paths = {c.name: file.sources[c.name].path for c in self._columns if c.name in file.sources}
        stored = list({path[0]: None for path in paths.values() if path[0] not in file.partition})
        with _open(file.path) as source:
            if (
                source.size() != file.size
                or group.number >= footer.num_row_groups
                or footer.row_group(group.number).num_rows != group.num_rows
            ):
                raise DataError(
                    f"{file.path} has changed since the dataset was made: make it again"
                )
            opened = parquet.ParquetFile(
                source,
                metadata=footer,
                pre_buffer=False,
                page_checksum_verification=True,
                # Spark's timestamps. In nanoseconds, pyarrow lets a far one wrap around in silence.
                coerce_int96_timestamp_unit="us",
            )
            table = opened.read_row_group(group.number, stored, use_threads=False)
        if stored and table.num_rows != group.num_rows:
            raise pa.ArrowInvalid(f"a row group of {group.num_rows} rows gave {table.num_rows}")
        result, size = {}, 0
        for column in self._columns:
            path = paths.get(column.name, ())
            if not path:
                chunks = [pa.nulls(group.num_rows)]
            elif path[0] in file.partition:
                chunks = [pa.repeat(file.partition[path[0]], group.num_rows)]
            else:
                chunks = table[path[0]].chunks
            made = [column.convert(chunk, path[1:], file.path) for chunk in chunks]
            whole = result[column.name] = rows.join_column(made)
            size += sum(each.nbytes for each in (whole if isinstance(whole, tuple) else [whole]))
            if column.form.kind == "raw":
                size += sum(chunk.nbytes for chunk in chunks)
        return result, size


def _open(path: str) -> Any:
    """By itself, pyarrow would take some names for addresses on a network."""
    return pa.OSFile(os.fsencode(path))


def _footer(path: str) -> Any:
    with _open(path) as source:
        return parquet.read_metadata(source)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise SystemCallError(f"cannot read {path}: {os.strerror(error.errno)}") from None
        raise DataError(
            f"{path} is damaged, cut short or not Parquet: write it again, or choose the other "
            f'files with a glob, such as "*.parquet". pyarrow says: {error}'
        ) from None


def _partitions(paths: list[str]) -> list[dict[str, Any]]:
    """A partition column has integers if all its values are such, and else strings."""
    texts = list(map(partition_of, paths))
    worded = {
        name
        for each in texts
        for name, text in each.items()
        if text is not None
        and not (re.fullmatch("-?[0-9]+", text) and -(2**63) <= int(text) < 2**63)
    }

    def scalar(name: str, text: str | None) -> Any:
        return pa.scalar(text if text is None or name in worded else int(text))

    return [{name: scalar(name, text) for name, text in each.items()} for each in texts]


def _check_omissions(listing: Listing) -> None:
    for folder, name in map(os.path.split, listing.passed_over):
        if name == "_delta_log":
            raise DataError(
                f"{folder} is a Delta table, whose files also hold rows that were deleted or "
                "replaced: write its rows as plain Parquet, or name the files that are current"
            )
    hidden = [
        path
        for path in listing.passed_over
        if not any(f"{file}/".startswith(f"{path}/") for file in listing.files)
    ]
    empty = [path for path in listing.files if not os.path.getsize(path)]
    for paths, why in (
        (hidden, "like every name that begins with _: if it is data, write the _ in the path"),
        (empty, "as it has no bytes: if its writer failed, write it again"),
    ):
        if paths:
            others = f" (and {len(paths) - 1} more)" if paths[1:] else ""
            warnings.warn(f"pskv: {paths[0]}{others}: left out, {why}", stacklevel=6)
