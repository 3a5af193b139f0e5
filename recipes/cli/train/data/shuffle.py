"""A shuffle that needs no memory: it tells which example comes at any one position."""

import hashlib

ROUNDS = 6


def shuffled(position: int, count: int, key: str) -> int:
    """A Feistel network permutes a range of 4^k numbers. It is applied until one falls in ours."""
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
