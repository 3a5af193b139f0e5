"""A shuffle in constant memory: it computes which example belongs at a given position."""

import hashlib

ROUNDS = 6


def shuffled(position: int, count: int, key: str) -> int:
    """A Feistel network permutes 4^k numbers. It is repeated until the result is below `count`."""
    half = max(2, (count.bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for turn in range(ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "big") & mask)
        position = left << half | right
        if position < count:
            return position
