"""How a table rounds to 16 bits. Stored rows rest on these bits, so no release may change them.

Each function takes float32 rows, and gives float32 rows that the dtype can hold.
"""

import ml_dtypes
import numpy as np

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WORD = 2**64 - 1


def mix(x):
    """The output function of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & WORD
    return x ^ x >> 31


def hash_of(name):
    data = name.encode()
    result = mix(len(data) + 1)
    for start in range(0, len(data) + 1, 8):
        result = mix(result ^ int.from_bytes(data[start : start + 8], "little"))
    return result


def nearest(rows, dtype):
    return rows.astype(DTYPES[dtype]).astype(np.float32)


def as_sent(gradients, dtype):
    """A row of float16 travels divided by the least power of two that brings it within range."""
    if dtype == "bfloat16":
        return nearest(gradients, dtype)
    fraction, exponent = np.frexp(np.abs(gradients).max(axis=1, keepdims=True))
    exponent += (fraction > 65504 / 65536) - 16
    return np.ldexp(nearest(np.ldexp(gradients, -exponent), dtype), exponent)


def draws(key, seed, ids, version, dim):
    """16 random bits for each element of these rows, in the update that makes `version`."""
    salt = mix(mix(hash_of(key) + mix(seed) & WORD) + mix(version) & WORD)
    seeds = np.array([mix(salt ^ id & WORD) for id in ids], np.uint64)[:, None]
    x = seeds.astype(np.uint32) + np.arange(dim, dtype=np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D) ^ (seeds >> 32).astype(np.uint32)
    return (x ^ x >> 15) * np.uint32(0x846CA68B) >> 16


def stochastic(rows, dtype, random):
    """Adds random / 65,536 of the last place that is kept, and rounds towards zero."""
    digits, least_exponent = (8, -125) if dtype == "bfloat16" else (11, -13)
    size = np.abs(rows).astype(np.float64)
    place = np.ldexp(1.0, np.maximum(np.frexp(size)[1], least_exponent) - digits)
    return np.copysign(np.floor(size / place + random / 65536) * place, rows).astype(np.float32)
