"""Orders a table's numeric keys in buckets, so that a lookup costs the same at any length.

A key's bucket is its whole part, after scaling, modulo the number of buckets. Keys are stored
bucket after bucket, and a lookup compares one short run of them.
"""

from itertools import count, islice
from math import isqrt
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array

# Every lookup compares as many keys as the fullest bucket has, and a spare bucket costs 4 bytes.
_BUCKETS_A_KEY = 4


class Keys(NamedTuple):
    """The data of a `find`. Text keys need no buckets."""

    table: str
    buckets: int = 0
    scale: float = 1.0


def bucket_of(keys: Array, buckets: int, scale: float) -> Array:
    whole = keys if keys.dtype.kind == "i" else (keys * keys.dtype.type(scale)).astype(np.int64)
    return np.abs(whole) % buckets


def in_buckets(keys: Array) -> tuple[Array, int, float]:
    """Give the order in which to store sorted, distinct keys, with the buckets and the scale."""
    scale = 1.0
    if keys.dtype.kind == "f":
        gap, size = float(np.diff(keys).min(initial=1)), float(np.abs(keys).max(initial=1))
        # A power of two scales exactly, and the product must fit a whole number.
        scale = float(2.0 ** min(np.ceil(-np.log2(gap)), 62 - np.ceil(np.log2(size))))
    primes = (
        n
        for n in count(max(3, _BUCKETS_A_KEY * len(keys)))
        if all(n % d for d in range(2, isqrt(n) + 1))
    )
    # Keys that are all multiples of one prime cannot be so of the next few as well.
    buckets = min(islice(primes, 3), key=lambda n: np.bincount(bucket_of(keys, n, scale)).max())
    return np.argsort(bucket_of(keys, buckets, scale), kind="stable"), buckets, scale
