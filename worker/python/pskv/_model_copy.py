"""Fails a job whose workers each keep a copy of the model, and end with copies that differ.

A worker that ends leaves its progress in a key, and compares it with what others have left there.
So nobody waits, the last to end sees them all, and a worker that dies counts for nothing.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import NoReturn

import numpy as np

from ._errors import Error, MismatchError
from ._optimizers import Add
from ._store import Store

# The key has a row for each rank: its progress, and one of these once it has ended.
_STOPPED, _FINISHED = 1, 2


class ModelCopy:
    """What the store keeps of a model to its end, without keeping the model itself."""

    def __init__(self, kv: Store, key: str, what: str, remedy: str) -> None:
        self.progress = 0  # the same on workers whose copies are alike
        self.differs = False  # unlike the others' at any progress, as in a round of LocalSGD
        self.may_stop = False  # the copy differs, but was saved and not used since
        self.is_final = False  # this worker can no longer get the others' model
        self._is_alone = False
        self._kv, self._key, self._what, self.remedy = kv, key, what, remedy

    def compare_at_end(self) -> None:
        """Every worker that has the model calls this once."""
        kv = self._kv
        if kv.num_workers > 1:
            zeros = np.zeros((kv.num_workers, 2), np.int64)
            kv.init(self._key, zeros, optimizer=Add(), mode="async", saved=False)
            kv._model_copies.append(self)
            kv._check_at_end(self._check)

    def has_any_ended(self) -> bool:
        return self in self._kv._model_copies and bool(self._kv.pull(self._key).any())

    def check_none_left_behind(self, met: int) -> None:
        """Raises if a worker has finished with an older model. `met` workers have come to a save or
        to the end of an epoch."""
        if met < self._kv.num_workers and self in self._kv._model_copies:
            self._compare()

    def go_on_alone(self) -> None:
        """For a worker that replaces its model after others have ended: they cannot agree."""
        self._is_alone = True

    def note_use(self) -> None:
        self.may_stop = False
        if self.is_final:
            self._refuse(self._kv.rank)

    def _is_trained(self) -> bool:
        return self.progress > 0 or self.differs

    def _check(self) -> None:
        kv, self.is_final = self._kv, True
        # A worker that has trained only other models leaves this one to those who train it.
        if not self._is_trained() and any(each._is_trained() for each in kv._model_copies):
            return
        if self.differs and not self.may_stop:
            self._refuse(kv.rank)
        if self._is_alone:
            return
        own = np.zeros((kv.num_workers, 2), np.int64)
        own[kv.rank] = self.progress, _STOPPED if self.differs else _FINISHED
        kv.push_async(self._key, own).wait()
        # The exit status is not known yet, and a worker that fails has died, not ended.
        kv._core.push_before_abort((kv._layouts[self._key],), (-own,), (own,))
        self._compare()
        if self.differs:
            remedy = f"resume from the checkpoint, or {self.remedy}"
            warnings.warn(f"pskv: {self._fact(kv.rank)}: {remedy}", stacklevel=1)

    def _compare(self) -> None:
        progress, how = self._kv.pull(self._key).T
        is_behind = (how == _FINISHED) & (progress < max(self.progress, progress.max()))
        if is_behind.any() and not self._is_alone:
            # A job that outlives deaths would take an abort for one, and succeed.
            with contextlib.suppress(Error):
                self._kv._core.close()
            self._refuse(int(is_behind.argmax()))

    def _fact(self, rank: int) -> str:
        return f"{self._what} ends in worker {rank} with a model that lacks other workers' steps"

    def _refuse(self, rank: int) -> NoReturn:
        raise MismatchError(f"{self._fact(rank)}: {self.remedy}")
