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


def read_layer(checkpoint, manifest, pattern):
    """By table and chunk, and then by array: the pieces joined."""
    chunks = {key["name"]: key["table"]["chunks"] for key in manifest["keys"] if "table" in key}
    pieces = collections.defaultdict(lambda: collections.defaultdict(list))
    for part in checkpoint.glob(pattern):
        for name, tensor in sorted(tensors_in(part.read_bytes()).items()):
            key, piece, array = name.rsplit("#", 2)
            if key in chunks:
                pieces[key, int(piece) % chunks[key]][array].append(tensor)
    return {
        place: {
            name: each[0] if name == "counts" else np.concatenate(each)
            for name, each in arrays.items()
        }
        for place, arrays in pieces.items()
    }


def apply_changes(old, new, ttl):
    version, _, _, is_whole, *_ = new["counts"].tolist()
    if is_whole:
        return new
    aged_by = version - int(old["counts"][0])
    named = [new["ids"], new.get("removed", new["ids"])]
    merged = {"counts": new["counts"]}
    if "candidates" in new:
        named.append(new["candidates"].view(np.uint64).reshape(-1, 2)[:, 0])
        left = old["candidates"].reshape(-1, 4) + np.uint32([0, 0, 0, aged_by if ttl else 0])
        stays = ~np.isin(left.view(np.uint64)[:, 0], np.concatenate(named)) & (left[:, 3] <= ttl)
        merged["candidates"] = np.concatenate([left[stays], new["candidates"].reshape(-1, 4)])
    stays = ~np.isin(old["ids"], np.concatenate(named))
    if ttl:
        old = {**old, "ages": old["ages"] + np.uint32(aged_by)}
        stays &= old["ages"] <= ttl
    for array in new.keys() - {"counts", "candidates", "removed"}:
        merged[array] = np.concatenate([old[array][stays], new[array]])
    return merged


def read_tables(directory):
    """Of the newest checkpoint: by key and then by array, all the chunks joined."""
    checkpoint = newest(directory)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    ttls = {key["name"]: key["table"]["ttl"] for key in manifest["keys"] if "table" in key}
    chunks = read_layer(checkpoint, manifest, "part-*")
    for layer, _ in enumerate(manifest["changes_since"], 1):
        for place, new in read_layer(checkpoint, manifest, f"changes-{layer}-*").items():
            chunks[place] = apply_changes(chunks.get(place), new, ttls[place[0]])
    tables = collections.defaultdict(lambda: collections.defaultdict(list))
    for (key, _), arrays in sorted(chunks.items()):
        for array, tensor in arrays.items():
            tables[key][array].append(tensor[None] if array == "counts" else tensor)
    return {
        key: {array: np.concatenate(each) for array, each in arrays.items()}
        for key, arrays in tables.items()
    }


def contents(directory):
    """All of the newest checkpoint's tables as bytes, whatever its layers, but for `uses`."""
    found = {}
    for key, arrays in read_tables(directory).items():
        order = np.argsort(arrays["ids"])
        found[key, "candidates"] = sorted(
            arrays.pop("candidates", np.zeros(0)).reshape(-1, 4).tolist()
        )
        found[key, "counts"] = np.delete(arrays.pop("counts"), 3, axis=1).tolist()
        found.update(
            {(key, name): arrays[name][order].tobytes() for name in arrays.keys() - {"uses"}}
        )
    return found


def dense_contents(directory):
    """Each piece of a dense key in the newest checkpoint, from the last layer that has it."""
    checkpoint, pieces = newest(directory), {}
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    dense = {key["name"] for key in manifest["keys"] if "table" not in key}
    layers = range(1, len(manifest["changes_since"]) + 1)
    for pattern in "part-*", *(f"changes-{layer}-*" for layer in layers):
        for part in checkpoint.glob(pattern):
            found = collections.defaultdict(dict)
            for name, tensor in tensors_in(part.read_bytes()).items():
                key, piece, array = name.rsplit("#", 2)
                if key in dense:
                    found[key, piece][array] = tensor.tobytes()
            pieces.update(found)
    return pieces


def rewrite_in_format_1(directory, reorder):
    """Of a checkpoint of plain tables. `reorder` gives the order of a piece's rows from its ids."""
    checkpoint = newest(directory)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["format"] = 1
    del manifest["id"], manifest["changes_since"]
    for key in manifest["keys"]:
        key["arrays"] = [array for array in key["arrays"] if array != "uses"]
        del key["table"]["chunks"]
        for option in "min_count", "ttl", "missing":
            del key["table"][option]
    for part in checkpoint.glob("part-*.safetensors"):
        tensors = tensors_in(part.read_bytes())
        data = safetensors.numpy.save(
            {
                name: tensor[reorder(tensors[name.rpartition("#")[0] + "#ids"])]
                for name, tensor in tensors.items()
                if not name.endswith(("#uses", "#counts"))
            }
        )
        part.write_bytes(data)
        digest = hashlib.sha256(data).hexdigest()
        manifest["files"][part.name] = {"bytes": len(data), "sha256": digest}
    text = json.dumps(manifest).encode()
    (checkpoint / "manifest.json").write_bytes(text)
    line = f"{hashlib.sha256(text).hexdigest()}  manifest.json\n"
    (checkpoint / "manifest.json.sha256").write_text(line)
