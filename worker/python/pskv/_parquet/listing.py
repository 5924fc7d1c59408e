"""Which files some paths stand for, by the rules of docs/data.md, and what their names say."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from .._errors import ArgumentError, DataError, SystemCallError

_MAGIC = b"PAR1\x15"  # the last byte tells it from text that begins with PAR1
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SUMMARIES = re.compile(r"_(common_)?metadata|_SUCCESS|_(started|committed)_\w+")


class Listing:
    def __init__(self, paths: Iterable[bytes]) -> None:
        self.files: list[str] = []
        self.passed_over: list[str] = []  # for their underscore, though they may hold rows
        for path in map(os.fsdecode, paths):
            before = len(self.files)
            try:
                for match, is_hidden in _matches(path):
                    self._add(match, is_hidden)
            except OSError as error:
                raise SystemCallError(f"cannot list {error.filename}: {error.strerror}") from None
            if len(self.files) == before:
                is_there = os.path.lexists(path)
                raise DataError(
                    f"there are no files in {path}" if is_there else f"no file matches {path}"
                )
        if not self.files:
            raise ArgumentError("there are no paths: name a file, a directory or a glob")

    def _add(self, path: str, is_hidden: bool) -> None:
        if is_hidden:
            if not _SUMMARIES.fullmatch(os.path.basename(path)):
                self.passed_over.append(path)
        elif os.path.isdir(path):
            for name in sorted(os.listdir(path), key=os.fsencode):
                if not name.startswith("."):
                    self._add(os.path.join(path, name), name.startswith("_"))
        elif os.path.isfile(path):
            self.files.append(path)
        else:
            os.stat(path)
            raise OSError(errno.EINVAL, "Not a regular file", path)


def has_parquet(paths: Iterable[bytes]) -> bool:
    try:
        return any(map(_is_parquet, Listing(paths).files))
    except (DataError, OSError):
        return False  # a Reader reports that


def partition_of(path: str) -> dict[str, str | None]:
    """The columns that Hive's directories, such as day=3, give to each row of a file."""
    pairs = (name.partition("=") for name in path.split("/")[:-1])
    return {
        unquote(name): None if value == _HIVE_NULL else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _matches(path: str) -> Iterator[tuple[str, bool]]:
    """Each match, and whether a wildcard stands for an underscore at the start of a name in it."""
    if os.path.lexists(path) or not re.search(r"[*?[]", path):
        yield path, False
        return
    patterns = os.path.normpath(path).split("/")
    for match in sorted(glob.glob(path), key=os.fsencode):
        names = zip(os.path.normpath(match).split("/"), patterns)
        yield match, any(name[:1] == "_" and pattern[:1] in ("*", "?") for name, pattern in names)


def _is_parquet(path: str) -> bool:
    if path.lower().endswith(".parquet"):
        return True
    with open(path, "rb", buffering=0) as file:
        return file.read(len(_MAGIC)) == _MAGIC
