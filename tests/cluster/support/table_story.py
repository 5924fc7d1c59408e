"""Seeded random calls on many tables, with the results that table_model.py gives for them.

In each step every worker pushes to every table. Then one worker for each table makes some other
calls on it. Those come after its own push and before its next, so the results do not depend on
timing, although there is no barrier.
"""

import itertools
import random

import numpy as np

import sixteen_bits
from table_model import RULES, Table

LIVES = [
    {"min_count": min_count, "ttl": ttl, "missing": missing}
    for min_count, ttl, missing in itertools.product((1, 2, 3), (None, 1, 4), ("init", "zeros"))
]
DTYPES = ["float32", "float64", "float16", "bfloat16"]
# Some differ only in their upper halves.
ANY_IDS = [*range(8), *(2**32 + i for i in range(8)), *(i << 56 for i in range(1, 9))]
ANY_IDS += [*range(-8, 0), -(2**63), 2**63 - 1, 2**32 - 1, -(2**32)]
IDS_BY_ROWS = {None: ANY_IDS, 30: [*range(30)], 2**32: [*range(15), *range(2**32 - 15, 2**32)]}


def scanned(kv, key, batch_size=None):
    """All of a table's ids, rising, and their rows."""
    batches = list(kv.scan_rows(key, batch_size=batch_size))
    assert all(0 < len(ids) == len(rows) <= (batch_size or len(ids)) for ids, rows in batches)
    if not batches:
        return np.zeros(0, np.int64), kv.pull_rows(key, [], create=False)
    ids, rows = map(np.concatenate, zip(*batches))
    order = np.argsort(ids)
    return ids[order], rows[order]


def comparable(result):
    """Equal only for the same bits, whichever dtype holds them."""
    if isinstance(result, tuple):
        return [*map(int, result[0])], comparable(result[1])
    if isinstance(result, np.ndarray):
        return [element.hex() for element in result.astype(float).flat]
    return result


def play(kv, steps, after_step=lambda step: None):
    """Makes this worker's calls, and checks their results."""
    for step, calls in enumerate(steps):
        for rank, name, arguments, options, expected in calls:
            if rank not in (kv.rank, None):
                continue
            if name == "scan_rows":
                result = comparable(scanned(kv, *arguments, **options))
            else:
                result = comparable(getattr(kv, name)(*arguments, **options))
            assert result == expected, (
                f"step {step}: {name}{arguments} {options} gave\n{result}, not\n{expected}"
            )
        after_step(step)


class Story:
    """Each method returns steps for `play`, and takes `tables` to where those leave them."""

    def __init__(self, seed, workers):
        self.workers = workers
        self._random, self._noise = random.Random(seed), np.random.default_rng(seed)
        self.tables = [self._new_table(*each) for each in itertools.product(DTYPES, LIVES)]

    def init(self, with_values=False):
        calls = []
        for table in self.tables:
            options = {**table.options, "optimizer": RULES[table.next_rule]}
            if with_values and self._random.random() < 0.3:
                ids = self._random.sample(table.ids, 6)
                options.update(ids=ids, values=self._rows(table, ids))
                table.set_rows(ids, options["values"])
            calls.append((None, "init_table", (table.key,), options, None))
        return [calls]

    def train(self, steps):
        return [[*self._round(), *self._other_calls()] for _ in range(steps)]

    def check_all(self):
        """Every worker reads everything, and changes nothing."""
        calls = [(None, "barrier", (), {}, None)]
        for table in self.tables:
            reads = [self._scan(table), self._stats(table), self._pull(table, table.ids, False)]
            calls += [(None, *call) for call in reads]
            calls.append((None, "version", (table.key,), {}, table.version))
        return [[*calls, (None, "barrier", (), {}, None)]]

    def change_lives(self):
        """Draws other options for the tables, as a job may give them before a restore."""
        for table in self.tables:
            table.restore_with(**self._random.choice(LIVES))

    def _new_table(self, dtype, life):
        choice = self._random.choice
        rows, rule = choice([None, *IDS_BY_ROWS]), choice([*RULES])
        options = {"dim": choice([1, 3, 8, 17]), "dtype": dtype, "reduce": choice(["sum", "mean"])}
        options.update(life, rows=rows, std=choice([1, 1e-4]), seed=choice([0, 7, 2**64 - 1]))
        key = "-".join(map(str, [dtype, *life.values(), rule]))
        return Table(key, IDS_BY_ROWS[rows], rule, **options)

    def _ids(self, table):
        """With repeats, sometimes none, and some far more often than others."""
        weights = [1 / (2 + 7 * i % len(table.ids)) for i in range(len(table.ids))]
        return self._random.choices(table.ids, weights, k=self._random.choice([0, 2, 6, 12, 25]))

    def _rows(self, table, ids):
        rows = self._noise.standard_normal((len(ids), table.dim)) * self._random.choice([1, 1e-5])
        if table.has_16_bits and self._random.random() < 0.5:
            return rows.astype(sixteen_bits.DTYPES[table.dtype])
        return rows.astype(table.wide)

    def _round(self):
        calls = []
        for table in self.tables:
            if table.rule != "none" and table.version > 0 and self._random.random() < 0.03:
                table.next_rule = self._random.choice([*RULES][1:])
                calls.append((None, "set_optimizer", (RULES[table.next_rule], table.key), {}, None))
        for reduce, weights in ("sum", [1]), ("mean", [0, 1, 1, 3]):
            tables = [table for table in self.tables if table.options["reduce"] == reduce]
            pushes = []
            for rank in range(self.workers):
                weight, ids = self._random.choice(weights), [self._ids(table) for table in tables]
                rows = [*map(self._rows, tables, ids)]
                arguments = [table.key for table in tables], ids, rows
                options = {"weight": weight} if reduce == "mean" else {}
                calls.append((rank, "push_rows", arguments, options, None))
                pushes.append([(*each, weight) for each in zip(ids, rows)])
            for table, *of_table in zip(tables, *pushes):
                table.push_rows(of_table)
        return calls

    def _other_calls(self):
        kinds = [self._some_pull, self._some_pull, self._set, self._delete, self._scan, self._stats]
        for table in self.tables:
            rank = self._random.randrange(self.workers)
            for kind in self._random.choices(kinds, k=self._random.randrange(4)):
                yield rank, *kind(table)

    def _some_pull(self, table):
        return self._pull(table, self._ids(table), self._random.random() < 0.5)

    def _pull(self, table, ids, create):
        expected = comparable(table.pull_rows(ids, create))
        return "pull_rows", (table.key, ids), {"create": create}, expected

    def _set(self, table):
        ids = [*dict.fromkeys(self._ids(table))]
        values = self._rows(table, ids)
        return "set_rows", (table.key, ids, values), {}, table.set_rows(ids, values)

    def _delete(self, table):
        ids = self._ids(table)
        return "delete_rows", (table.key, ids), {}, table.delete_rows(ids)

    def _scan(self, table):
        options = {"batch_size": self._random.choice([1, 5, 100, 100])}
        return "scan_rows", (table.key,), options, comparable(table.scan_rows())

    def _stats(self, table):
        return "table_stats", (table.key,), {}, table.table_stats()
