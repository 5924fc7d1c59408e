"""Usage: seeds.py FOLDER. Writes each target's first inputs to FOLDER/TARGET."""

import gzip
import json
import math
import struct
import sys
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "cluster/stored/checkpoint-format-1"
BREAK = b"\n--\n"


def read_header(name):
    content = (SAMPLE / f"{name}.safetensors").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    header.pop("__metadata__", None)
    return header


def table_header(chunk, dtype, layer=0):
    """Five rows and four candidates, as format 2 has them. A later layer removes two ids."""
    arrays = {
        "value": (dtype, [5, 2]),
        "state0": ("F32", [5, 1]),
        "ids": ("U64", [5]),
        "uses": ("U8", [5]),
        "ages": ("U32", [5]),
        "candidates": ("U32", [4, 4]),
    }
    if layer:
        arrays["removed"] = ("U64", [2])
    header, end = {}, 0
    for name, (kind, shape) in arrays.items():
        start, end = end, end + math.prod(shape) * int(kind.lstrip("BFU")) // 8
        header[f"t#{chunk}#{name}"] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    start = 2048 - 80 * (2 - layer)  # where the target puts its counts
    offsets = [start, start + 80]
    header[f"t#{chunk}#counts"] = {"dtype": "U64", "shape": [10], "data_offsets": offsets}
    return header


def checkpoint():
    def joined(*sections):
        return BREAK.join(json.dumps(section).encode() for section in sections)

    manifest = json.loads((SAMPLE / "manifest.json").read_text())
    workers = read_header("workers")
    yield joined(manifest, read_header("part-0"), read_header("part-1"), workers)
    table = manifest["keys"][-1]
    manifest.update(format=2, keys=[table])
    table["arrays"] += ["uses", "ages", "candidates"]
    table["table"]["chunks"] = 2
    for dtype, kind, max_bytes in ("float16", "F16", 0), ("bfloat16", "BF16", 200):
        table["dtype"] = dtype
        # The target's ages are large numbers.
        table["table"].update(min_count=2, ttl=5 * 10**8, missing="zeros", max_bytes=str(max_bytes))
        whole = table_header(0, kind), table_header(1, kind), workers
        changes = table_header(0, kind, 1), table_header(1, kind, 1)
        yield joined(manifest, *whole)
        yield joined({**manifest, "id": "2", "changes_since": ["1"]}, *whole, *changes)


def record(payload, flag=0):
    return struct.pack("<II", 0xCED7230A, flag << 29 | len(payload)) + payload


def reader():
    table = 'label,x,"y ""z"""\n1,2.5,3\n0,-1e3,\n# note\n1,"4",NaN\n0,7,8\n'
    first = record(struct.pack("<IfQQ", 0, 1, 7, 0) + b"data")
    records = first + record(struct.pack("<IfQQ2f", 2, 0, 8, 0, 1, 2), 1) + record(b"rest", 3)
    images = struct.pack(">IIII", 0x803, 3, 1, 2) + bytes(range(6))
    files = [
        (1, b"one\r\ntwo\rthree\n\nfour"),
        (2, b"+1:0.5 qid:3 1:2.5 18446744073709551615:1 # note\n-1 4 5\n0\n1 2:1e-3\n"),
        (3, table.encode()),
        (3, table.replace("\n", "\r\n").encode("utf-16")),
        (3, b'\xef\xbb\xbfsep=;\nTitle\n\nx;city;y\n1,5;Rome;1\n2,5;"New\nYork";0\n'),
        (3, b"1\t2\tred\n0\t3\tblue\n"),
        (4, records),
        (4, records + BREAK + b"0\t0\n1\t%d\n" % len(first)),
        (5, images + BREAK + struct.pack(">II", 0x801, 3) + b"\0\1\2"),
    ]
    for kind, content in files:
        yield bytes([kind, 0, 2]) + content
        yield bytes([kind, 0x42, 14]) + content
        yield bytes([0, 0, 1]) + content
        yield bytes([kind, 0, 5]) + gzip.compress(content, mtime=0)


def cores():
    for choices in range(8):
        yield bytes([choices])
        yield bytes([choices]) + bytes(10)


def framing():
    places = {3: struct.pack("<QQQ", 64, 0, 0), 4: struct.pack("<QQQ", 64, 128, 4096)}
    for choices in range(16):
        for carriage in range(5):
            joined = b"payload" if carriage == 0 else places.get(carriage, b"")
            prefix = struct.pack("<BBBxIII", 6, carriage, choices >> 3, 6, 7, 0)
            frames = prefix + b"header" + joined + (BREAK + b"payload") * (carriage == 1)
            yield bytes([choices, 16]) + frames + b"\n==\n" + frames


def replica():
    yield bytes([7, 255, 0, 0])
    for choices in 0, 1, 3, 5, 7:
        for start in range(0, 180, 6):
            yield bytes([choices, start, 20, 3])
            yield bytes([choices, start, 0, 0, 1, 0, 37 * start % 256, start, 1])


def state():
    for steps in range(24):
        yield bytes([steps, steps // 2, 0])
        yield bytes([steps, steps, 0, 0, 0, 10 * steps, 0, 1])


def wire():
    for decoder in range(4):
        for kind in range(32):
            yield bytes([decoder, 0, kind, 1, 1, 1, 0])


if __name__ == "__main__":
    for target in checkpoint, cores, framing, reader, replica, state, wire:
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed-{number}").write_bytes(seed)
