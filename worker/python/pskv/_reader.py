"""Reads one shard of a dataset's files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Literal, NamedTuple, Union

from . import _arguments, _batch, _core
from ._batch import Batch, ReaderInfo, Record
from ._errors import ArgumentError, ClosedError
from ._shards import Shard

Path = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
Column = Union[str, int]

_FORMATS = {name: code for code, name in enumerate(_batch.FORMATS)}
_FORMATS["tsv"] = _FORMATS["csv"]
_LABELS = {"numbers": 0, "binary": 1, "names": 2}  # pskv_labels
_HEADERS = {None: 0, True: 1, False: 2, "ignore": 3}  # pskv_header

# For each set of hashed columns, their order in the first reader, and whether each was numeric.
_first_hashed: dict[frozenset[str], dict[str, bool]] = {}


class _Recipe(NamedTuple):
    """What it takes to open the same reader again, in this process or another."""

    paths: tuple[bytes, ...]
    options: tuple[object, ...]
    hashed: bool
    like: _Recipe | None

    def open(self, shard: Shard, like: _core.Reader | None = None) -> _core.Reader:
        if self.like is None:
            return _core.Reader(self.paths, shard, self.options)
        return _core.Reader(self.paths, shard, self.options, like or self.like.open(shard))


class Reader:
    """Part `part_index` of `num_parts` of some files, directories or globs; with neither, all.

    Iterating gives each record's bytes; see also `records` and `batches`. All three go on from the
    reader's position, but once a loop has seen the end, the next loop starts the same epoch again.
    A `seed` shuffles. The other options are those of pskv_reader_options (docs/data.md).

    A reader is for one thread at a time. A forked child may use its copy, and a pickle holds the
    options and the position.
    """

    def __init__(
        self,
        paths: Path | Iterable[Path],
        *,
        num_parts: int | None = None,
        part_index: int | None = None,
        seed: int | None = None,
        epoch: int = 0,
        num_loaders: int = 1,
        loader_index: int = 0,
        format: Literal["auto", "lines", "libsvm", "csv", "tsv", "recordio", "idx"] = "auto",
        labels: Literal["numbers", "binary", "names"] = "numbers",
        refuse_infinity: bool = False,
        shuffle_bytes: int | None = None,
        skip_lines: int = 0,
        header: bool | Literal["ignore"] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quotes: bool = True,
        comments: bool = True,
        multiline: bool = False,
        label_column: Column | None = None,
        weight_column: Column | None = None,
        columns: Iterable[Column] | None = None,
        ignore_columns: Iterable[Column] | None = None,
        ignore_index: bool = False,
        hash_columns: bool = False,
        numeric_columns: Iterable[Column] | None = None,
        like: Reader | None = None,
        allow_rounding: bool = False,
        id_columns: Iterable[Column] | None = None,
    ) -> None:
        if str(format).lower() == "parquet":
            raise ArgumentError("a Reader does not read Parquet: use pskv.torch.ShardDataset")
        if (num_parts is None) != (part_index is None):
            raise ArgumentError("num_parts and part_index go together: give both, or neither")
        if not isinstance(header, (bool, str, type(None))) or header not in _HEADERS:
            raise ArgumentError(f'header must be True, False, "ignore" or None, not {header!r}')
        if like is not None and not isinstance(like, Reader):
            raise ArgumentError(f"like must be a Reader, not {type(like).__name__}")
        model = None if like is None else like._recipe
        hashed = bool(hash_columns) or (model is not None and model.hashed)
        part = (1, 0) if num_parts is None else (num_parts, part_index)
        shard = Shard.checked(*part, num_loaders, loader_index, seed, epoch)
        is_tsv = str(format).lower() == "tsv"
        options = (  # in the order in which the extension reads them
            _arguments.choice(format, _FORMATS, "format"),
            _arguments.choice(labels, _LABELS, "kind of labels"),
            bool(refuse_infinity),
            0 if shuffle_bytes is None else _count(shuffle_bytes, "shuffle_bytes", 1),
            _count(skip_lines, "skip_lines", 0),
            _HEADERS[header],
            _delimiter("\t" if delimiter is None and is_tsv else delimiter),
            _character(decimal, "decimal"),
            not quotes,
            not comments,
            bool(multiline),
            None if label_column is None else _column(label_column),
            None if weight_column is None else _column(weight_column),
            _columns(columns),
            _columns(ignore_columns),
            bool(ignore_index),
            hashed,
            _columns(numeric_columns),
            bool(allow_rounding),
            _columns(id_columns),
        )
        self._recipe: _Recipe = _Recipe(encode_paths(paths), options, hashed, model)
        self._open(shard, None if like is None else like._core)
        for note in self._info.notes:
            warnings.warn(f"pskv: {note}", stacklevel=2)
        if hashed and like is None:
            _compare_hashed(self._info, columns is None, numeric_columns is None)

    def _open(self, shard: Shard, like: _core.Reader | None = None) -> None:
        self._shard = shard
        self._core: _core.Reader | None = self._recipe.open(shard, like)
        self._info: ReaderInfo = _batch.to_info(self._core.describe(), self._recipe.hashed)
        self._has_moved = self._end_was_seen = False

    @property
    def info(self) -> ReaderInfo:
        return self._info

    @property
    def num_parts(self) -> int:
        return self._shard.num_parts

    @property
    def part_index(self) -> int:
        return self._shard.part_index

    @property
    def epoch(self) -> int:
        return self._shard.epoch

    def __repr__(self) -> str:
        return (
            f"<pskv.Reader format={self._info.format} num_parts={self.num_parts} "
            f"part_index={self.part_index} epoch={self.epoch}>"
        )

    # ---- Reading ----

    def __iter__(self) -> Iterator[bytes]:
        return self._read(_core.Reader.next, False)

    def records(self) -> Iterator[Record]:
        """Each record with its file, offset and key."""
        return map(Record._make, self._read(_core.Reader.next, True))

    def batches(self, size: int) -> Iterator[Batch]:
        """Parsed records, `size` at a time. The last batch may be smaller."""
        each = self._read(_core.Reader.next_batch, _count(size, "a batch's size", 1))
        return (_batch.to_batch(fields, self._info) for fields in each)

    def _read(self, step: Callable[[_core.Reader, Any], Any], argument: object) -> Iterator[Any]:
        if self._end_was_seen:
            self.restart()
        while True:
            self._has_moved = True
            item = step(self._handle(), argument)
            if item is None:
                self._end_was_seen = True
                return
            yield item

    # ---- Positions ----

    def restart(
        self,
        epoch: int | None = None,
        *,
        num_loaders: int | None = None,
        loader_index: int | None = None,
    ) -> None:
        """Starts again: in another epoch, or as one of the loaders that share this part.

        What is not given stays as it is. The files are not listed or inspected again.
        """
        if (num_loaders is None) != (loader_index is None):
            raise ArgumentError("num_loaders and loader_index go together: give both, or neither")
        old = self._shard
        shard = Shard.checked(
            old.num_parts,
            old.part_index,
            old.num_loaders if num_loaders is None else num_loaders,
            old.loader_index if loader_index is None else loader_index,
            old.seed if old.shuffle else None,
            old.epoch if epoch is None else epoch,
        )
        self._handle().restart(shard)
        self._shard = shard
        self._has_moved = self._end_was_seen = False

    def save(self) -> bytes:
        """The place after the last record that was read, as 128 bytes that are valid anywhere."""
        return self._handle().save()

    def restore(self, position: bytes) -> None:
        """Goes on from a saved place, in its epoch. Other files or options are a MismatchError."""
        if not isinstance(position, (bytes, bytearray, memoryview)):
            raise ArgumentError(f"a position is bytes, not {type(position).__name__}")
        self._shard = self._shard._replace(epoch=self._handle().restore(bytes(position)))
        self._has_moved, self._end_was_seen = True, False

    def __getstate__(self) -> tuple[Any, ...]:
        self._handle()
        position = self.save() if self._has_moved else None
        return self._recipe, self._shard, position, self._end_was_seen

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._recipe, shard, position, end_was_seen = state
        self._open(shard)
        if position is not None:
            self.restore(position)
        self._end_was_seen = end_was_seen

    # ---- The end ----

    def close(self) -> None:
        """Releases the files and the memory, as dropping the reader does."""
        self._core = None

    def __enter__(self) -> Reader:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def _handle(self) -> _core.Reader:
        if self._core is None:
            raise ClosedError("the reader was closed")
        return self._core


def _compare_hashed(info: ReaderInfo, order_is_found: bool, kinds_are_found: bool) -> None:
    """Readers of the same columns most likely feed one model, though that is not certain."""
    if not (info.columns and info.numeric):
        return
    kinds = dict(zip(info.columns, info.numeric))
    first = _first_hashed.setdefault(frozenset(kinds), kinds)
    if (order_is_found and list(kinds) != list(first)) or (kinds_are_found and kinds != first):
        warnings.warn(
            "pskv: an earlier reader hashed these columns in another order, or took others of them "
            "for numbers, so the same rows get other indices: for one model, pass it as like=",
            stacklevel=3,
        )


def encode_paths(paths: Any) -> tuple[bytes, ...]:
    if isinstance(paths, (set, frozenset)):
        raise ArgumentError("a set of paths has another order in each process: pass a list")
    several = isinstance(paths, Iterable) and not isinstance(paths, (str, bytes, os.PathLike))
    if hasattr(paths, "read"):
        raise ArgumentError("a reader takes paths, not an open file")
    try:
        encoded = tuple(map(os.fsencode, paths if several else [paths]))
    except (TypeError, UnicodeError) as error:
        raise ArgumentError(f"paths: {error}") from None
    if any(b"\0" in path for path in encoded):
        raise ArgumentError("a path cannot hold a NUL character")
    return encoded


def _count(value: object, what: str, low: int) -> int:
    return _arguments.integer(value, what, low, _arguments.MAX_WORD)


def _character(value: object, what: str) -> bytes:
    if value is None:
        return b"\0"
    if not (isinstance(value, str) and len(value) == 1 and "\0" < value < "\x7f"):
        raise ArgumentError(f"{what} must be one ASCII character, not {value!r}")
    return value.encode()


def _delimiter(value: object) -> bytes:
    if value is None:
        return b""
    if not (isinstance(value, str) and value):
        raise ArgumentError(f"delimiter must be one or more characters, not {value!r}")
    return _arguments.text(value, "delimiter").encode()


def _column(column: object) -> str:
    if isinstance(column, str):
        return _arguments.text(column, "a column's name")
    return str(_arguments.integer(column, "a column's number", 0, 2**32 - 1))


def _columns(columns: object) -> tuple[str, ...] | None:
    if columns is None:
        return None
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return tuple(map(_column, columns if several else [columns]))  # type: ignore[call-overload]
