"""What Embedding and EmbeddingBag share: a table in place of `weight`, and what that rules out."""

from __future__ import annotations

import functools
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .. import _arguments
from .._errors import ArgumentError
from .._optimizers import Optimizer
from .._store import Store
from .._tensors import Array
from ._anchor import HOW_TO_COPY_ROWS, HOW_TO_USE_ROWS, refuse
from ._compiling import uncompiled
from ._device import OnDevice, pools_here
from ._features import FROZEN, SKIPPED, UNPADDED, Feature, check_integers, words
from ._guarded_grad import unguarded
from ._join import is_outside
from ._lookups import Lookups
from ._stamp import check_stamp, take_stamp
from ._tying import Options, open_table

_Module = TypeVar("_Module", bound="TableModule")

_COPIED_ELEMENTS = 2**20  # at a time

# PyTorch's options of which a table has only one value, and what to do for another.
_FIXED = {
    "sparse": (True, "A step changes only the rows that were looked up: leave sparse out"),
    "max_norm": (None, "Apply torch.renorm to the rows that the module returns"),
    "scale_grad_by_freq": (False, "Give it Adagrad, which also takes less from frequent ids"),
}


class TableModule(nn.Module):
    """Its subclasses also derive from PyTorch's, so that code which looks for embeddings to
    initialise finds them, and is told what to do instead."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        kv: Store,
        key: str,
        *,
        padding_idx: int | None = None,
        optimizer: Optimizer | None = None,
        weight: Tensor | None = None,
        ids: Tensor | Array | None = None,
        std: float = 1.0,
        seed: int = 0,
        max_bytes: int | None = None,
        min_count: int = 1,
        ttl: int | None = None,
        missing: Literal["init", "zeros"] = "init",
        staleness: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        sparse: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
    ) -> None:
        # Not super(), as PyTorch's constructor would allocate every row.
        nn.Module.__init__(self)
        if not isinstance(kv, Store):
            raise ArgumentError(
                f"expected a store from pskv.create or pskv.attach, not {type(kv).__name__}"
            )
        self.num_embeddings, self.embedding_dim, self.key = num_embeddings, embedding_dim, key
        self.sparse, self.max_norm, self.norm_type = sparse, max_norm, norm_type
        self.scale_grad_by_freq, self.padding_idx = scale_grad_by_freq, padding_idx
        _arguments.integer(embedding_dim, "embedding_dim", 1, 2**32 - 1)
        if not isinstance(dtype, (torch.dtype, type(None))):
            raise ArgumentError(f"dtype must be a torch.dtype, such as torch.bfloat16: {dtype!r}")
        if staleness is not None:
            _arguments.integer(staleness, "staleness", 0, 2**32 - 1)
        if device is None and torch.get_default_device().type == "meta":
            remedy = "Build the model by its constructor, and then call the trainer's load_model()"
            refuse(key, "it cannot be made without values, as from_pretrained does", remedy)
        options = Options(
            num_embeddings=num_embeddings,
            embedding_dim=embedding_dim,
            optimizer=optimizer,
            std=std,
            seed=seed,
            max_bytes=max_bytes,
            staleness=staleness,
            min_count=min_count,
            ttl=ttl,
            missing=missing,
        )
        self._table = open_table(
            kv,
            _arguments.key_name(key),
            options,
            weight=weight,
            ids=ids,
            padding=self.padding_idx,
            shows_padding=isinstance(self, nn.Embedding),
            dtype=dtype,
            device=device,
        )
        self.anchor = self._table.anchor
        self._lookups = Lookups(kv)

    @classmethod
    def from_pretrained(
        cls: type[_Module],
        embeddings: Tensor,
        kv: Store,
        key: str,
        *,
        freeze: bool = True,
        **options: Any,
    ) -> _Module:
        """As in PyTorch, with rank 0's `embeddings`. `options` are the constructor's.

        `num_embeddings` defaults to the number of rows, or to None if `ids` say whose they are.
        """
        if not isinstance(embeddings, Tensor) or embeddings.dim() != 2:
            raise ArgumentError(f'table "{key}": embeddings must be a tensor of shape (rows, dim)')
        options.setdefault("device", embeddings.device)
        count, dim = embeddings.shape
        count = options.pop("num_embeddings", count if options.get("ids") is None else None)
        return cls(count, dim, kv, key, weight=embeddings, **options).requires_grad_(not freeze)

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's own rule, if it does not follow the torch optimizer. It may be replaced."""
        return self._table.rule

    @optimizer.setter
    def optimizer(self, rule: Optimizer | None) -> None:
        self._table.rule = rule

    @uncompiled
    def prefetch(self, input: Tensor, *, stale: bool = False) -> None:
        """Fetches the rows for a later call with these ids, in the background.

        They include every step before that call, so the fetch may have to wait for one. With
        `stale` it starts at once, and misses the steps between.
        """
        with unguarded():
            self._lookups.prefetch([self._ids(input)], stale, may_put_off=False)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, key={self.key!r}"

    # ---- Lookups ----

    def _feature(self, *arguments: Any) -> Feature:
        """Of the arguments of forward. Call this and `_ids` where anchors are unguarded."""
        raise NotImplementedError

    def _look_up(self, *arguments: Any) -> Tensor:
        refuse_tracing(self.key)
        with unguarded():
            feature = self._feature(*arguments)
            (rows,) = self._lookups.look_up([feature], joined=False)
        return feature.finish(rows) if feature.finish else rows

    def _ids(self, input: Tensor) -> Feature:
        """A feature with a row for each id; or for a device, for each distinct one."""
        table, padding = self._table, self.padding_idx
        anchor = table.anchor
        if self._parameters["anchor"] is not anchor:
            remedy = "Make the module on the device where it runs, and give first rows as weight="
            refuse(self.key, "its parameter cannot be replaced", remedy)
        kind = UNPADDED
        if padding is not None:
            is_read = padding != table.padding.zero_id and isinstance(self, nn.Embedding)
            kind = FROZEN if is_read else SKIPPED
        creates = self.training and anchor.requires_grad and torch.is_grad_enabled()
        if pools_here(anchor):
            feature = Feature(table, words(table.key, input, "ids"), kind, padding or 0, creates)
            if anchor.dtype is not table.dtype:
                feature.finish = functools.partial(Tensor.to, dtype=anchor.dtype)
            return feature
        check_integers(table.key, input, "ids")
        return OnDevice(table, input, kind, padding, creates)

    def _has_hooks(self) -> bool:
        return bool(
            self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
        )

    # ---- What would need all the rows ----

    def _copy_as(self, kind: Any, **options: Any) -> Any:
        """`kind` is the class of PyTorch's that the module stands for."""
        table, count = self._table, self.num_embeddings
        if count is None:
            raise ArgumentError(
                f'table "{self.key}": to_torch() needs a module that has num_embeddings, as any '
                "64-bit id may have a row here: read the ids and their rows with kv.scan_rows"
            )
        if is_outside(table.kv):
            raise ArgumentError(
                f'table "{self.key}": worker {table.kv.rank} was restarted and cannot read rows '
                "yet: call the optimizer's join() before to_torch()"
            )
        weight = self.anchor.new_empty(int(count), table.dim)
        at_once = _COPIED_ELEMENTS // (table.dim + 16)
        for first in range(0, len(weight), at_once):
            part = weight[first : first + at_once]
            ids = torch.arange(first, first + len(part), device="cpu")
            host = torch.empty(part.shape, dtype=table.dtype, device="cpu")
            part.copy_(table.kv.pull_rows(table.key, ids, host, create=False))
        if table.padding.zero_id is not None:
            weight[table.padding.zero_id] = 0
        freeze = not self.anchor.requires_grad
        plain = kind.from_pretrained(weight, freeze, padding_idx=self.padding_idx, **options)
        return plain.train(self.training)

    def __getattr__(self, name: str) -> Any:
        # An AttributeError would let `if hasattr(module, "weight")` pass the table by in silence.
        if name == "weight":
            refuse(self.key, "it has no .weight", HOW_TO_USE_ROWS)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse(self.key, "its .weight cannot be assigned", HOW_TO_USE_ROWS)
        if name in _FIXED and value != _FIXED[name][0]:
            refuse(self.key, f"it cannot have {name}={value}", _FIXED[name][1])
        if name == "padding_idx":
            value = _padding_id(value, self.num_embeddings)
            if "_table" in vars(self):
                self._table.padding.add_module(value, isinstance(self, nn.Embedding))
        super().__setattr__(name, value)

    def reset_parameters(self) -> NoReturn:
        refuse(self.key, "it cannot be reset", "Make a module on a new key")

    def __getstate__(self) -> NoReturn:
        refuse(self.key, "it cannot be copied or pickled", HOW_TO_COPY_ROWS)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse(self.key, "it cannot be scripted", HOW_TO_COPY_ROWS)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # With keep_vars the entries are the live tensors, which never fall behind the table.
        if not keep_vars:
            destination[f"{prefix}anchor"] = take_stamp(self._table)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override,unused-ignore]
        name = f"{prefix}anchor"
        if f"{prefix}weight" in state_dict:
            remedy = (
                "Take it out of the state, and give it to the module as weight= or to kv.set_rows"
            )
            refuse(self.key, f'load_state_dict cannot give it "{prefix}weight"', remedy)
        if name in state_dict:
            check_stamp(self._table, state_dict[name], name)
        super()._load_from_state_dict({**state_dict, name: self.anchor}, prefix, *arguments)


def refuse_tracing(key: str) -> None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
        refuse(key, "it cannot be exported or traced", HOW_TO_COPY_ROWS)


def _padding_id(padding_idx: int | None, count: int | None) -> int | None:
    """The padding id as an int64 tensor holds it."""
    if padding_idx is None:
        return None
    if count is None:
        word = _arguments.integer(padding_idx, "padding_idx", -(2**63), _arguments.MAX_WORD)
        return word - 2**64 if word >= 2**63 else word
    return _arguments.integer(padding_idx, "padding_idx", -count, count - 1) % count
