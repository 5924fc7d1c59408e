"""A table's whole life as plain dictionaries, which a store must match bit for bit.

Ids are Python integers in the range of int64. It computes in the dtype that the servers use, where
table_reference.py checks the rules' formulas in float64.
"""

import dataclasses

import numpy as np

import pskv
import sixteen_bits

RULES = {
    "none": None,
    "add": pskv.Add(),
    "momentum": pskv.SGD(lr=0.1, momentum=0.9),
    "adagrad": pskv.Adagrad(lr=0.1, initial_accumulator_value=0.5),
    "rowwise": pskv.RowwiseAdagrad(lr=0.1, initial_accumulator_value=0.5),
    "adam": pskv.Adam(lr=0.1, betas=(0.5, 0.75)),
}


def first_state(rule, dim, dtype):
    """A row's state, with one line for each of the rule's arrays."""
    arrays = {"none": 0, "add": 0, "adam": 2}.get(rule, 1)
    start = 0.5 if rule in ("adagrad", "rowwise") else 0
    return np.full((arrays, 1 if rule == "rowwise" else dim), start, dtype)


def step(rule, w, state, g, t):
    """Returns the new rows, and changes `state`, which is indexed by array and then by row."""
    if rule in ("none", "add"):
        return g if rule == "none" else w + g
    if rule == "momentum":
        state[0] = 0.9 * state[0] + g
        return w - 0.1 * state[0]
    if rule == "adagrad":
        state[0] += g * g
        return w - 0.1 * (g / (np.sqrt(state[0]) + 1e-10))
    if rule == "rowwise":
        squares = np.square(g, dtype=float).cumsum(axis=1)[:, -1:]  # `sum` has another order
        state[0] += (squares / g.shape[1]).astype(g.dtype)
        return w - (0.1 / (np.sqrt(state[0], dtype=float) + 1e-10)).astype(g.dtype) * g
    state[0] = 0.5 * state[0] + 0.5 * g
    state[1] = 0.75 * state[1] + 0.25 * g * g
    root = (1 - 0.75**t) ** 0.5
    return w - 0.1 / (1 - 0.5**t) * (state[0] / (np.sqrt(state[1]) / root + 1e-8 / root))


def sum_by_id(ids, rows, sums):
    for id, row in zip(ids, rows):
        sums[id] = sums[id] + row if id in sums else row
    return sums


@dataclasses.dataclass
class Row:
    value: np.ndarray
    state: np.ndarray
    named_at: int  # the table's version when it was last named, created or set


@dataclasses.dataclass
class Candidate:
    count: int
    named_at: int


class Table:
    """`options` are init_table's. It can have only the rows of `ids`."""

    def __init__(self, key, ids, rule, **options):
        self.key, self.ids, self.options = key, ids, options
        self.rule = self.next_rule = rule
        self.dim, self.dtype = options["dim"], options["dtype"]
        self.has_16_bits = self.dtype in sixteen_bits.DTYPES
        self.wide = np.dtype("float32" if self.has_16_bits else self.dtype)
        self.rows, self.candidates = {}, {}
        self.version = self.steps = self.expired = self.deleted = 0
        with pskv.create("local") as kv:
            kv.init_table(key, self.dim, dtype=self.wide, std=options["std"], seed=options["seed"])
            self.first_values = dict(zip(ids, self._nearest(kv.pull_rows(key, ids))))

    def push_rows(self, pushes):
        """One round, of (ids, gradients, weight) from each worker. A sum's weights are 1."""
        total_weight = sum(weight for _, _, weight in pushes)
        if total_weight == 0:
            return
        totals = {}
        for ids, gradients, weight in pushes:
            if len(ids) > 0 and weight > 0:
                own = sum_by_id(ids, gradients.astype(self.wide), {})
                sent = np.array([*own.values()])
                sent = sixteen_bits.as_sent(sent, self.dtype) if self.has_16_bits else sent
                sum_by_id(own, weight * sent, totals)
        if self.next_rule != self.rule:
            self.rule, self.steps = self.next_rule, 0
            for row in self.rows.values():
                row.state = self._first_state()
        ids = [id for id in totals if self._name(id)]
        self.version += 1
        self.steps += 1
        if ids:
            divisor = total_weight if self.options["reduce"] == "mean" else 1
            self._update(ids, np.array([totals[id] for id in ids]) / divisor)
        self._expire()

    def pull_rows(self, ids, create):
        rows = np.zeros((len(ids), self.dim), self.wide)
        for row, id in zip(rows, ids):
            if id not in self.rows and create and self.options["min_count"] == 1:
                self._put(id, self.first_values[id])
            if id in self.rows:
                row[:] = self.rows[id].value
            elif self.options["missing"] == "init" and self.options["min_count"] == 1:
                row[:] = self.first_values[id]
        return rows

    def set_rows(self, ids, values):
        for id, value in zip(ids, self._nearest(values.astype(self.wide))):
            self._put(id, value)

    def delete_rows(self, ids):
        for id in ids:
            self.deleted += self.rows.pop(id, None) is not None
            self.candidates.pop(id, None)

    def scan_rows(self):
        """The ids, rising, and their rows."""
        return sorted(self.rows), self.pull_rows(sorted(self.rows), create=False)

    def table_stats(self):
        row_bytes = self.dim * (2 if self.has_16_bits else self.wide.itemsize)
        row_bytes += self._first_state().nbytes + (36 if self.options["ttl"] else 32)
        rows, candidates = len(self.rows), len(self.candidates)
        size = rows * row_bytes + 16 * candidates
        return pskv.TableStats(rows, candidates, size, 0, self.expired, self.deleted)

    def restore_with(self, **changes):
        """As when it is saved, and restored into a table with other options."""
        if not self.options["ttl"]:
            for each in *self.rows.values(), *self.candidates.values():
                each.named_at = self.version
        self.options = {**self.options, **changes}
        if self.options["min_count"] == 1:
            self.candidates.clear()
        self._expire()

    def _nearest(self, rows):
        return sixteen_bits.nearest(rows, self.dtype) if self.has_16_bits else rows

    def _first_state(self):
        return first_state(self.rule, self.dim, self.wide)

    def _put(self, id, value):
        self.rows[id] = Row(value, self._first_state(), self.version)
        self.candidates.pop(id, None)

    def _name(self, id):
        """Counts an update for the id. Returns whether it then has a row."""
        if id not in self.rows:
            count = self.candidates[id].count + 1 if id in self.candidates else 1
            if count < self.options["min_count"]:
                self.candidates[id] = Candidate(count, self.version)
                return False
            self._put(id, self.first_values[id])
        self.rows[id].named_at = self.version
        return True

    def _update(self, ids, gradients):
        rows = [self.rows[id] for id in ids]
        states = np.array([row.state for row in rows])
        values = np.array([row.value for row in rows])
        values = step(self.rule, values, states.swapaxes(0, 1), gradients, self.steps)
        if self.has_16_bits:
            random = sixteen_bits.draws(self.key, self.options["seed"], ids, self.version, self.dim)
            values = sixteen_bits.stochastic(values, self.dtype, random)
        for row, value, state in zip(rows, values, states):
            row.value, row.state = value, state

    def _expire(self):
        oldest = self.version - (self.options["ttl"] or self.version)
        count = len(self.rows)
        self.rows = {id: row for id, row in self.rows.items() if row.named_at >= oldest}
        self.candidates = {id: c for id, c in self.candidates.items() if c.named_at >= oldest}
        self.expired += count - len(self.rows)
