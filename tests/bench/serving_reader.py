"""The client of serving.py. It takes its orders as JSON, and prints its result so."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import pskv

SCATTER = np.uint64(0x9E3779B97F4A7C15)
BLOCK = 10_000


def ids_of(numbers):
    return numbers.astype(np.uint64) * SCATTER


def rows_of(numbers, dim):
    return np.add.outer(numbers, np.arange(dim)).astype(np.float32)


class Redis:
    """Speaks Redis's protocol with whole arrays, so that no time goes into Python's objects."""

    def __init__(self, port, dim):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.dim, self.row_head = dim, b"$%d\r\n" % (4 * dim)
        self.key = np.dtype([("head", "S4"), ("id", "u8"), ("tail", "S2")])
        row = [("head", f"S{len(self.row_head)}"), ("row", "f4", dim), ("tail", "S2")]
        self.row, self.keys = np.dtype(row), {}

    def _keys(self, ids):
        if (keys := self.keys.get(len(ids))) is None:
            keys = self.keys[len(ids)] = np.array([(b"$8\r\n", 0, b"\r\n")] * len(ids), self.key)
        keys["id"] = ids
        return keys

    def _ask(self, request, reply_bytes):
        self.socket.sendall(request)
        reply = np.empty(reply_bytes, np.uint8)
        assert self.socket.recv_into(reply, 0, socket.MSG_WAITALL) == reply_bytes
        return reply

    def set(self, ids, rows):
        pairs = np.empty(len(ids), [("key", self.key), ("value", self.row)])
        pairs["key"], pairs["value"] = self._keys(ids), (self.row_head, 0, b"\r\n")
        pairs["value"]["row"] = rows
        request = b"*%d\r\n$4\r\nMSET\r\n" % (2 * len(ids) + 1) + pairs.tobytes()
        assert self._ask(request, 5).tobytes() == b"+OK\r\n"

    def get(self, ids):
        head = len(b"*%d\r\n" % len(ids))
        request = b"*%d\r\n$4\r\nMGET\r\n" % (len(ids) + 1) + self._keys(ids).tobytes()
        return self._ask(request, head + len(ids) * self.row.itemsize)[head:].view(self.row)["row"]


def resident_bytes(pids):
    pages = (Path(f"/proc/{pid}/statm").read_text().split()[1] for pid in pids)
    return 4096 * sum(map(int, pages))


def fill(directory, redis, tables, rows, dim):
    """Each table has ids of its own, so that Redis needs no longer keys."""
    with pskv.create("local") as kv:
        for table, own in zip(tables, np.arange(len(tables) * rows).reshape(-1, rows)):
            kv.init_table(table, dim)
            for numbers in np.array_split(own, rows // BLOCK):
                kv.set_rows(table, ids_of(numbers), rows_of(numbers, dim))
                redis.set(ids_of(numbers), rows_of(numbers, dim))
        kv.init("saves", np.zeros(1))
        kv.push("saves", np.ones(1))
        kv.save(directory)


def time_lookups(get, requests, pause_s):
    """Returns each one's time, and the last answer."""
    times_s = []
    for request in requests:
        if pause_s:
            time.sleep(pause_s)
        start = time.perf_counter()
        found = get(request)
        times_s.append(time.perf_counter() - start)
    return times_s, found


def figures(times_s, rows):
    median_us, slow_us = 1e6 * np.percentile(times_s, [50, 99])
    return {"rows_per_s": rows / sum(times_s), "median_us": median_us, "slow_us": slow_us}


def run_lookups(get, numbers, dim, pause_s, by_table):
    """`numbers` has for each table a row of each request."""
    joined = np.hstack(numbers)
    requests = [*zip(*map(ids_of, numbers))] if by_table else ids_of(joined)
    times_s, found = time_lookups(get, requests, pause_s)
    assert np.array_equal(np.vstack(found), rows_of(joined[-1], dim))
    return figures(times_s, joined.size)


def run_floor(calls, pause_s):
    printed = subprocess.check_output(["echo-floor", str(calls), str(round(pause_s * 1e6))])
    return figures(np.array(printed.split(), float) / 1e6, calls)


def main(directory, bags, rows, dim, lookups, repeats, port, serving, pids):
    redis, tables = Redis(port, dim), [f"t{number}" for number in range(len(bags))]
    before = {name: resident_bytes(each) for name, each in pids.items()}
    fill(directory, redis, tables, rows // len(bags), dim)
    shared = pskv.attach(settings=serving)
    tcp = pskv.attach(settings={**serving, "PSKV_TRANSPORT": "tcp"})
    shared.wait_version("saves", 0)
    result = {name: (resident_bytes(each) - before[name]) / rows for name, each in pids.items()}
    key, each = tables if len(tables) > 1 else tables[0], rows // len(bags)
    contenders = {
        "redis": redis.get,
        "tcp": lambda ids: tcp.pull_rows(key, ids, create=False),
        "shared": lambda ids: shared.pull_rows(key, ids, create=False),
    }
    random, runs = np.random.default_rng(0), {}
    for title, (calls, samples, pause_s) in lookups.items():
        for name in [*contenders] * repeats:
            numbers = [
                random.integers(each, size=(calls, samples * bag)) + table * each
                for table, bag in enumerate(bags)
            ]
            by_table = name != "redis" and key is tables
            run = run_lookups(contenders[name], numbers, dim, pause_s, by_table)
            runs.setdefault(title, {}).setdefault(name, []).append(run)
            if name == "redis" and samples * sum(bags) == 1:
                runs[title].setdefault("floor", []).append(run_floor(calls, pause_s))
    print(json.dumps({"bytes_per_row": result, "runs": runs}), flush=True)
    shared.close(), tcp.close()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
