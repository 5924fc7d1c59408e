"""A parameter server for distributed training: the worker's side.

with pskv.create("dist_sync") as kv:
    kv.init("w", w, reduce="mean", optimizer=pskv.Adam(lr=1e-3))
    w = kv.pushpull("w", gradient, weight=len(batch))
"""

from . import _core
from ._batch import Batch, ReaderInfo, Record
from ._errors import (
    ArgumentError,
    ClosedError,
    ConfigError,
    DataError,
    DeadlockError,
    Error,
    FatalError,
    ForkedError,
    FullError,
    InterruptedCallError,
    JobFailedError,
    MismatchError,
    NetworkError,
    NoKeyError,
    NonFiniteError,
    OutOfMemoryError,
    PendingError,
    RefusedError,
    SetbackError,
    SkippedError,
    SystemCallError,
)
from ._hashing import hash_ids
from ._keys import KeyInfo
from ._optimizers import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Add,
    Assign,
    Optimizer,
    RMSprop,
    RowwiseAdagrad,
)
from ._reader import Reader
from ._shards import shard
from ._store import Store, attach, create
from ._tables import TableStats
from ._ticket import Ticket

__version__ = _core.VERSION

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Add",
    "ArgumentError",
    "Assign",
    "Batch",
    "ClosedError",
    "ConfigError",
    "DataError",
    "DeadlockError",
    "Error",
    "FatalError",
    "ForkedError",
    "FullError",
    "InterruptedCallError",
    "JobFailedError",
    "KeyInfo",
    "MismatchError",
    "NetworkError",
    "NoKeyError",
    "NonFiniteError",
    "Optimizer",
    "OutOfMemoryError",
    "PendingError",
    "RMSprop",
    "Reader",
    "ReaderInfo",
    "Record",
    "RefusedError",
    "RowwiseAdagrad",
    "SetbackError",
    "SkippedError",
    "Store",
    "SystemCallError",
    "TableStats",
    "Ticket",
    "attach",
    "create",
    "hash_ids",
    "shard",
]
