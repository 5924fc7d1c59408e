"""Writers of IDX and RecordIO, made from the formats' descriptions, and the public samples."""

import gzip
import os
import struct
from pathlib import Path

import pytest

MAGIC = struct.pack("<I", 0xCED7230A)
IDX_TYPES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def idx_bytes(array):
    code = array.dtype.str[1:]
    header = struct.pack(f">HBB{array.ndim}I", 0, IDX_TYPES[code], array.ndim, *array.shape)
    return header + array.astype(">" + code).tobytes()


def write(path, content):
    """Gzips if the name says so, and returns the path."""
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def recordio_bytes(payload):
    cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == MAGIC]
    parts = [payload[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, len(payload)])]
    flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts)
    )


def public_sample(name):
    """Other projects' files are not kept in this one: docs/data.md says where they come from."""
    folder = Path(os.environ.get("TEST_SAMPLES", Path(__file__).parents[4] / "shared/data"))
    if not (folder / name).exists():
        pytest.skip(f"the public sample {name} is absent: set TEST_SAMPLES to its folder")
    return folder / name
