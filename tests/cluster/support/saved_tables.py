"""Reads and writes checkpoints' tables with the safetensors package, as the manual defines them."""

import collections
import hashlib
import json

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

DTYPES = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
DTYPES.update(U8=np.uint8, U32=np.uint32, U64=np.uint64)


def newest(directory):
    return max(directory.glob("checkpoint-*"))


def tensors_in(data):
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(data)
    }


def read_tables(directory):
    """Of the newest checkpoint: by key and then by array, all the pieces joined."""
    pieces = collections.defaultdict(lambda: collections.defaultdict(list))
    for part in newest(directory).glob("part-*.safetensors"):
        for name, tensor in sorted(tensors_in(part.read_bytes()).items()):
            key, _, array = name.rsplit("#", 2)
            pieces[key][array].append(tensor)
    return {
        key: {array: np.concatenate(each) for array, each in arrays.items()}
        for key, arrays in pieces.items()
    }


def rewrite_in_format_1(directory, reorder):
    """Of a checkpoint of plain tables. `reorder` gives the order of a piece's rows from its ids."""
    checkpoint = newest(directory)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["format"] = 1
    for key in manifest["keys"]:
        key["arrays"] = [array for array in key["arrays"] if array not in ("uses", "dropped")]
        for option in "min_count", "ttl", "missing":
            del key["table"][option]
    for part in checkpoint.glob("part-*.safetensors"):
        tensors = tensors_in(part.read_bytes())
        data = safetensors.numpy.save(
            {
                name: tensor[reorder(tensors[name.rpartition("#")[0] + "#ids"])]
                for name, tensor in tensors.items()
                if not name.endswith(("#uses", "#dropped"))
            }
        )
        part.write_bytes(data)
        digest = hashlib.sha256(data).hexdigest()
        manifest["files"][part.name] = {"bytes": len(data), "sha256": digest}
    text = json.dumps(manifest).encode()
    (checkpoint / "manifest.json").write_bytes(text)
    line = f"{hashlib.sha256(text).hexdigest()}  manifest.json\n"
    (checkpoint / "manifest.json.sha256").write_text(line)
