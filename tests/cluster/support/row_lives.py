"""Tables whose rows are admitted, expire, are evicted and are deleted, in known numbers."""

import dataclasses

import numpy as np

import pskv
from monitoring import HOSTILE

AGING, CAPPED = HOSTILE[:2]
DIM = 8
# A row counts as its elements and 32 bytes, and 4 more with a ttl. A candidate counts as 16.
AGING_ROW_BYTES, CAPPED_ROW_BYTES = 4 * DIM + 36, 4 * DIM + 32
# As `live` leaves them.
LIVED = {
    AGING: pskv.TableStats(20, 7, 20 * AGING_ROW_BYTES + 7 * 16, evicted=0, expired=30, deleted=10),
    CAPPED: pskv.TableStats(50, 0, 50 * CAPPED_ROW_BYTES, evicted=25, expired=0, deleted=0),
}


def ones(ids):
    return ids, np.ones((len(ids), DIM), np.float32)


def init_tables(kv, capped_rows=50):
    kv.init_table(AGING, DIM, optimizer=pskv.SGD(lr=0.1), min_count=2, ttl=4)
    kv.init_table(CAPPED, DIM, max_bytes=capped_rows * CAPPED_ROW_BYTES)


def live(kv):
    """For a job of one worker. It makes six updates."""
    init_tables(kv)
    kv.push_rows(AGING, *ones(np.arange(100)))
    kv.push_rows(AGING, *ones(np.arange(60)))
    kv.delete_rows(AGING, np.arange(10))
    for _ in range(3):
        kv.push_rows(AGING, *ones(np.arange(10, 30)))
    kv.push_rows(AGING, *ones(np.arange(1000, 1007)))
    kv.set_rows(CAPPED, *ones(np.arange(75)))


def after_deleting(count, tables):
    """What `tables` become when AGING loses that many rows."""
    own = tables[AGING]
    less = {"rows": own.rows - count, "bytes": own.bytes - count * AGING_ROW_BYTES}
    return {**tables, AGING: dataclasses.replace(own, deleted=own.deleted + count, **less)}
