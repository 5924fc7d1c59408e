"""What a state dict holds of a table: not its rows, but which table it is and after which step.

Loading cannot bring rows back, so it checks that they are still those of the stamp. set_rows
and delete_rows make no step. A count of them would differ between workers, and between a resumed
job and an unbroken one, so a stamp has none: each worker remembers its own since its latest stamp.
"""

from __future__ import annotations

import contextlib
import zlib

import torch
from torch import Tensor

from .._errors import Error
from ._anchor import HOW_TO_COPY_ROWS, refuse
from ._join import has_yet_to_join
from ._table import Table

_UNKNOWN = -1


def take_stamp(table: Table) -> Tensor:
    table.kv._edits.unstamped.discard(table.key)
    table.last_stamp = _present(table)
    # Not integers, on which a program's arithmetic over a whole state dict would fail.
    return torch.tensor(table.last_stamp, dtype=torch.float64, device="cpu")


def _present(table: Table) -> list[int]:
    version = _UNKNOWN
    # The other layers are worth saving even after the store has closed or failed.
    with contextlib.suppress(Error):
        if not has_yet_to_join(table.kv):
            version = table.kv.version(table.key)
    return [zlib.crc32(table.key.encode()), version]


def check_stamp(table: Table, stamp: Tensor, name: str) -> None:
    # A restarted worker repeats the loads of the job's start, and join() then replaces them.
    if has_yet_to_join(table.kv):
        return
    remedy = f'{HOW_TO_COPY_ROWS}; to load only those, delete "{name}" from the state'
    if stamp.tolist() != _present(table):
        refuse(
            table.key, "load_state_dict cannot give it the rows of another step or table", remedy
        )
    if stamp.tolist() == table.last_stamp and table.key in table.kv._edits.unstamped:
        refuse(table.key, "load_state_dict cannot undo set_rows or delete_rows", remedy)
