"""Which columns are read, and the one form that each has in all files."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from .._errors import ArgumentError, DataError
from .._hashing import is_arrow_text

BAG = -1
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_LISTS = "list", "large_list", "list_view", "large_list_view"
_FLOATS = "float32", "float64"


class Form(NamedTuple):
    """What a column becomes."""

    # integer, float32, float64, bool, string, time, duration or raw; null if the file has no value
    # to tell it by; and None if it cannot be a tensor.
    kind: str | None
    shape: tuple[int, ...] = ()  # of a row: BAG for a list of any length


class Source(NamedTuple):
    """Where a column is in one file."""

    path: tuple[str, ...]  # a column of the file, then fields of structs
    form: Form
    stored: str  # Arrow's name for its type


Sources = dict[str, Source]


class Choices:
    """The options that name columns."""

    def __init__(
        self,
        columns: object = None,
        ignore_columns: object = None,
        id_columns: object = None,
        raw_columns: object = None,
        fill_nulls: object = None,
    ) -> None:
        if not isinstance(fill_nulls, (Mapping, type(None))):
            raise ArgumentError('fill_nulls is a dict of columns and values, such as {"user": -1}')
        self.ids, self.raw = _names(id_columns, "id_columns"), _names(raw_columns, "raw_columns")
        self.ignored = _names(ignore_columns, "ignore_columns")
        self.wanted = None if columns is None else _names(columns, "columns") + self.ids + self.raw
        self.fills: dict[str, Any] = dict(fill_nulls or {})
        _names(self.fills, "fill_nulls")

    def sources(self, fields: Iterable[Any], file: str) -> Sources:
        """Every column of a file. Each field of a struct is one, named struct/field."""
        found: Sources = {}
        for field in fields:
            for source in self._leaves((field.name,), field.type, ()):
                name = "/".join(source.path)
                if name in found and self._is_chosen(name):
                    raise DataError(
                        f'{file} has two columns named "{name}": rename one, or leave them out '
                        "(ignore_columns=)"
                    )
                found[name] = source
        return found

    def forms(self, files: Mapping[str, Sources]) -> dict[str, Form]:
        """The chosen columns, in the order in which they were named or else found."""
        known = list(dict.fromkeys(name for sources in files.values() for name in sources))
        for name in [*(self.wanted or ()), *self.ignored, *self.raw]:
            if not any(_is_within(each, name) for each in known):
                raise _unknown(name, known, next(iter(files)))
        for name in [*self.ids, *self.fills]:
            if name not in known:
                raise _unknown(name, known, next(iter(files)))
        if self.wanted is not None:
            known = [each for name in self.wanted for each in known if _is_within(each, name)]
        forms = {name: self._common_form(name, files) for name in known if self._is_chosen(name)}
        if not forms:
            raise ArgumentError(f"no column of {next(iter(files))} is chosen: name one (columns=)")
        return forms

    def _is_chosen(self, name: str) -> bool:
        if any(_is_within(name, each) for each in self.ignored):
            return False
        if self.wanted is None:
            return not _PANDAS_INDEX.fullmatch(name)
        return any(_is_within(name, each) for each in self.wanted)

    def _leaves(self, path: tuple[str, ...], kind: Any, shape: tuple[int, ...]) -> Iterator[Source]:
        name, kind = "/".join(path), getattr(kind, "storage_type", kind)
        if name in self.raw:
            yield Source(path, Form(None if shape else "raw"), str(kind))
        elif pa.types.is_struct(kind):
            for field in kind:
                yield from self._leaves((*path, field.name), field.type, shape)
        elif pa.types.is_fixed_size_list(kind):
            yield from self._leaves(path, kind.value_type, (*shape, kind.list_size))
        elif _is_list(kind) and not shape:
            yield from self._leaves(path, kind.value_type, (BAG,))
        else:
            made = _kind_of(kind)
            made = "integer" if name in self.ids and made in _FLOATS else made
            yield Source(path, Form(made, shape), f"lists of {kind}" if shape else str(kind))

    def _common_form(self, name: str, files: Mapping[str, Sources]) -> Form:
        form, witness = Form("null"), ""
        for file, sources in files.items():
            source = sources.get(name)
            if source is None and name not in self.fills:
                having = next(each for each in files if name in files[each])
                raise DataError(
                    f'{file} lacks column "{name}", which {having} has: leave it out '
                    f'(ignore_columns=), or take it as null there (fill_nulls={{"{name}": ...}})'
                )
            if source is None:
                continue
            if source.form.kind is None:
                raise DataError(
                    f'{file}: column "{name}" holds {source.stored}, which makes no tensor: leave '
                    "it out (ignore_columns=), or take Python objects "
                    f'(raw_columns="{source.path[0]}")'
                )
            common = _common(form, source.form)
            if common is None:
                raise DataError(
                    f'column "{name}" holds {files[witness][name].stored} in {witness}, but '
                    f"{source.stored} in {file}: if it is ids that were saved as floats, say so "
                    "(id_columns=); else write it in one type, or leave it out (ignore_columns=)"
                )
            form, witness = common, witness if common == form else file
        if form.kind != "null":
            return form
        # No file has a value, so only the options can say what is missing.
        fill = self.fills.get(name)
        if name in self.ids or isinstance(fill, int) or form.shape[:1] == (BAG,):
            return form._replace(kind="integer")
        return form._replace(kind="float64" if isinstance(fill, float) else "string")


def _is_list(kind: Any) -> bool:
    return str(kind).partition("<")[0] in _LISTS


def _kind_of(kind: Any) -> str | None:
    types = pa.types
    if types.is_dictionary(kind):
        return _kind_of(kind.value_type)
    if types.is_decimal(kind):
        return "integer" if kind.scale <= 0 else "float64"
    for fits, name in (
        (types.is_integer, "integer"),
        (types.is_float64, "float64"),
        (types.is_floating, "float32"),
        (types.is_boolean, "bool"),
        (is_arrow_text, "string"),
        (types.is_timestamp, "time"),
        (types.is_date, "time"),
        (types.is_duration, "duration"),
        (types.is_time, "duration"),
        (types.is_null, "null"),
    ):
        if fits(kind):
            return name
    return None


def _common(one: Form, other: Form) -> Form | None:
    """The form that holds the values of both exactly, if there is one."""
    for a, b in (one, other), (other, one):
        if a == Form("null") or (a.shape == b.shape and a.kind in ("null", b.kind)):
            return b
    if one.shape == other.shape and one.kind in _FLOATS and other.kind in _FLOATS:
        return Form("float64", one.shape)
    return None


def _is_within(name: str, column: str) -> bool:
    return name == column or name.startswith(column + "/")


def _names(given: Any, option: str) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if several else [given]
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"{option}: Parquet's columns go by name, unlike {name!r}")
    return sorted(names) if isinstance(given, (set, frozenset)) else names


def _unknown(name: str, known: Collection[str], file: str) -> ArgumentError:
    close = [each for each in known if each.lower() == name.lower()]
    close = close or difflib.get_close_matches(name, known, n=1)
    hint = f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(known):.400}"
    return ArgumentError(f'{file} has no column "{name}": {hint}')
