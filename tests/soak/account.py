"""What the keys of the soak must hold, worked out without the store.

Each worker adds only to columns of its own, its lane, and adds more with every step. So a lane's
value follows from the number of its worker's steps, and a push that is lost cannot make up for one
that is applied twice. Those numbers are in a file, which outlives a worker that is killed.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pskv

WORKERS, OBSERVERS = 4, 3
LASTING_RANKS = (1, 2)  # the workers that are never killed
WIDTH = 4 * WORKERS
ALL = slice(None)


class Board:
    """Memory that all processes of the soak share."""

    def __init__(self, folder: Path, mode: str = "r+") -> None:
        words = np.memmap(folder / "board", np.int64, mode, shape=2 + WORKERS + OBSERVERS)
        # A word each: workers must not pause; they must end the job.
        self.hurry, self.stop, self.counts = np.split(words, [1, 2])
        # A worker counts the steps whose pushes were all acknowledged, and an observer its pulls.
        self.steps, self.looks = np.split(self.counts, [WORKERS])


@dataclass(frozen=True)
class Key:
    name: str
    rows: int
    dtype: type
    options: dict
    # A step of a table takes one row in so many. A dense key has 1.
    period: int = 1

    @property
    def is_table(self) -> bool:
        return self.period > 1

    def init(self, kv: pskv.Store) -> None:
        options = {"optimizer": pskv.Add(), **self.options}
        if self.is_table:
            kv.init_table(self.name, WIDTH, dtype=self.dtype, init="zeros", **options)
        else:
            kv.init(self.name, np.zeros((self.rows, WIDTH), self.dtype), **options)

    def rows_of(self, step: int) -> slice:
        return slice(step % self.period, None, self.period)

    def ids(self, rows: slice) -> np.ndarray:
        return np.arange(self.rows, dtype=np.uint64)[rows] << np.uint64(40)

    def pull(self, kv: pskv.Store, rows: slice = ALL) -> np.ndarray:
        return kv.pull_rows(self.name, self.ids(rows)) if self.is_table else kv.pull(self.name)

    def total(self, steps: int, rows: slice = ALL) -> np.ndarray:
        """A column: what each of these rows holds in a lane after so many steps."""
        row = np.arange(self.rows)[rows, None]
        first = row % self.period
        turns = (steps - first + self.period - 1) // self.period
        # Step s adds s + 1, times a factor that tells a row from its neighbours.
        return (turns * (first + 1) + self.period * (turns * (turns - 1) // 2)) * (1 + row % 101)

    def check(self, value: np.ndarray, rank: int, least: int, most: int, rows: slice = ALL) -> None:
        """Requires that a rank's lane holds from `least` to `most` of its steps."""
        low = self.total(least, rows)
        high = low if most == least else self.total(most, rows)
        found = lane(value, rank)
        right = (low <= found) & (found <= high)
        if most == least + 1:
            right &= (found == low) | (found == high)
        if not right.all():
            row, column = np.argwhere(~right)[0]
            raise AssertionError(
                f'key "{self.name}" has {np.count_nonzero(~right)} wrong values of rank {rank}, '
                f"such as {found[row, column]}: {least} to {most} steps "
                f"give {low[row, 0]} to {high[row, 0]}"
            )


def lane(value: np.ndarray, rank: int) -> np.ndarray:
    return value[:, rank::WORKERS]


KEYS = [
    Key("sync", 2000, np.int64, {}),
    Key("sync small", 1, np.float64, {}),
    Key("async", 8500, np.int64, {"mode": "async"}),  # too large for push to copy
    Key("async small", 3, np.int64, {"mode": "async"}),
    Key("stale", 600, np.float64, {"staleness": 1}),
    Key("sync table", 20_000, np.float64, {}, period=50),
    Key("async table", 12_000, np.float64, {"mode": "async"}, period=2),  # sent in parts
]
