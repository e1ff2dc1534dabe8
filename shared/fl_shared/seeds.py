"""Where random choices come from."""

import secrets

import numpy as np
import xxhash


def derive_seed(*parts: int | str) -> int:
    """A seed that follows from its parts alone, small enough for every framework."""
    return xxhash.xxh3_64_intdigest(ascii(parts).encode()) >> 33


def seeded_generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))


def private_generator() -> np.random.Generator:
    """For whatever a privacy claim rests on: 256 bits from the operating system."""
    return np.random.default_rng(secrets.randbits(256))
