"""The soak's workers and observers: traffic.py worker|observer NUMBER, run in the job's folder."""

import contextlib
import itertools
import sys
import time
from pathlib import Path

import numpy as np

import pskv
from account import KEYS, WIDTH, WORKERS, Board, Key, lane

MEAN_PAUSE_S = 0.25
SAVES_PER_EPOCH = 0.6
# What a worker may wish for at the end of an epoch. Most saves write only changes.
SAVES = [b"background"] * 6 + [b"blocking"] * 2 + [b"full"]


def amounts(kv: pskv.Store, key: Key, step: int, before: np.ndarray | None) -> np.ndarray:
    """What brings this worker's lane to its total after the step; from `before`, if given."""
    rows = key.rows_of(step)
    total = key.total(step + 1, rows)
    value = np.zeros((len(total), WIDTH), key.dtype)
    start = key.total(step, rows) if before is None else lane(before[rows], kv.rank)
    lane(value, kv.rank)[:] = total - start
    return value


def exchange(kv: pskv.Store, key: Key, step: int, value: np.ndarray, random: np.random.Generator):
    """Pushes and pulls in a random way. Returns a function that gives what was pulled."""
    prefer_tickets, fused = random.random(2) < (0.6, 0.4)
    priority = int(random.integers(3))
    if key.is_table:
        ids = key.ids(key.rows_of(step))
        if prefer_tickets:
            kv.push_rows_async(key.name, ids, value, priority=priority)
        else:
            kv.push_rows(key.name, ids, value)
        return kv.pull_rows_async(key.name, ids).wait
    if fused and prefer_tickets:
        return kv.pushpull_async(key.name, value, out=value, priority=priority).wait
    if prefer_tickets:
        kv.push_async(key.name, value, priority=priority)
        return kv.pull_async(key.name).wait
    if fused:
        kv.pushpull(key.name, value, out=value)
        return lambda: value
    kv.push(key.name, value)
    return lambda: kv.pull(key.name)


def churn(kv: pskv.Store, step: int, random: np.random.Generator) -> None:
    """Rows and candidates come and expire, and a worker's own rows are as it has left them."""
    ids = WORKERS * (2 + step * 20 + random.integers(400, size=200))
    kv.push_rows("churning", ids, np.ones((len(ids), 8), np.float32))
    kept, deleted = (kv.rank + WORKERS * ((step + turn) % 2) for turn in range(2))
    value = np.full((1, 8), 1 + step % 200, np.float32)
    kv.set_rows("churning", [kept], value)
    kv.delete_rows("churning", [deleted])
    found = kv.pull_rows("churning", [kept, deleted])
    # The others' updates may have made the row expire.
    assert (found[0] == value).all() or not found[0].any(), found
    assert not found[1].any(), found


def make_step(kv: pskv.Store, step: int, left: dict, random: np.random.Generator) -> None:
    pulls = [
        exchange(kv, key, step, amounts(kv, key, step, left.pop(key.name, None)), random)
        for key in KEYS
    ]
    # Ids that never come again, so that rows are evicted all the time.
    ids = random.integers(1 << 62, size=200)
    kv.push_rows("evicting", ids, kv.pull_rows("evicting", ids))
    churn(kv, step, random)
    for key, pull in zip(KEYS, pulls):
        key.check(pull(), kv.rank, step + 1, step + 1, key.rows_of(step))


def inherit(kv: pskv.Store, steps: int) -> dict:
    """The values that a dead worker left, in which any chunk may have its unacknowledged step."""
    kv.barrier()
    left = {key.name: key.pull(kv) for key in KEYS}
    for key in KEYS:
        key.check(left[key.name], kv.rank, steps, steps + 1)
    return left


def worker(board: Board) -> None:
    with pskv.create("dist_sync") as kv:
        life = {"dtype": "bfloat16", "min_count": 2, "ttl": 40}
        kv.init_table("churning", 8, optimizer=pskv.Adam(), mode="async", **life)
        for key in KEYS:
            key.init(kv)
        kv.init_table("evicting", 16, optimizer=pskv.Adam(), mode="async", max_bytes=2 << 20)
        steps = int(board.steps[kv.rank])
        left = inherit(kv, steps) if kv.restarted else {}
        random = np.random.default_rng([kv.rank, steps])
        saving = None
        while True:
            for _ in range(random.integers(4, 8)):  # uneven, so that some sit rounds out
                if not board.hurry:
                    time.sleep(random.uniform(0, 2 * MEAN_PAUSE_S))
                make_step(kv, steps, left, random)
                board.steps[kv.rank] = steps = steps + 1
                kv.report(steps=steps)
            if saving:
                with contextlib.suppress(pskv.SkippedError):  # a death cut it short
                    saving.wait()
                saving = None
            wish = random.choice(SAVES) if random.random() < SAVES_PER_EPOCH / WORKERS else b""
            wishes = kv.allgather(b"stop" if board.stop else wish)
            is_last = b"stop" in wishes and None not in wishes
            if is_last or b"blocking" in wishes:
                kv.save("checkpoints", state=b"%d" % steps)
            elif b"background" in wishes or b"full" in wishes:
                saving = kv.save_async("checkpoints", state=b"%d" % steps, full=b"full" in wishes)
                continue
            if is_last:
                return
            kv.barrier()


def look(kv: pskv.Store, board: Board, key: Key) -> None:
    """An observer sees all that was acknowledged before it asked, and nothing that was not sent."""
    before = board.steps.tolist()
    value = key.pull(kv)
    for rank, after in enumerate(board.steps.tolist()):
        key.check(value, rank, before[rank], after + 1)


def survey(kv: pskv.Store) -> None:
    ids = [each for batch, _ in kv.scan_rows("churning", batch_size=200) for each in batch]
    assert len(ids) == len(set(ids)), "a scan gave a row twice"
    assert kv.table_stats("churning").evicted == 0


def observer(board: Board, number: int) -> None:
    """The first stays attached. The others attach anew for each key."""
    keys = itertools.cycle(KEYS)
    while True:
        with pskv.attach() as kv:
            kv.wait_version("sync", kv.version("sync"))
            for key in keys:
                look(kv, board, key)
                if key.is_table:
                    survey(kv)
                board.looks[number] += 1
                if number > 0:
                    break
                time.sleep(0.4)
        time.sleep(1)


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        worker(Board(Path()))
    else:
        observer(Board(Path()), int(sys.argv[2]))
