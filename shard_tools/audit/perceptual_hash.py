"""Knows a picture again after resizing or re-encoding, and finds such copies among millions."""

from collections.abc import Iterator

import numpy as np

# The signs of the picture's 256 lowest frequencies, lowest first, and its colours in 3 x 3 parts.
PERCEPTUAL_HASH = np.dtype([("bits", "<u8", 4), ("colours", "u1", 27)])

_COARSE_BITS, _ALL_BITS, _COLOUR_LEVELS = 10, 36, 8  # by which a copy may differ
_ROUNDS = 40
_NEIGHBOURS = 4
_FINE_BITS_SORTED = 24
_AT_ONCE = 2**15  # hashes, so that the arrays in between stay in the CPU's cache

_BY_FREQUENCY = np.argsort(np.hypot(*np.indices((16, 16))).ravel(), kind="stable")
# A frequency that a picture hardly has would take its sign from the codec's noise.
_LEANING = np.where(np.arange(256) % 3, 0.02, -0.02)


def perceptual_hash(colour: np.ndarray) -> bytes:
    """Of a float32 (3, H, W) picture. Its size and aspect ratio don't matter."""
    height, width = colour.shape[1:]
    spectrum = _cosines(height) @ colour.mean(axis=0) @ _cosines(width).T
    signs = spectrum.ravel()[_BY_FREQUENCY] > _LEANING
    colours = _thirds(height) @ colour @ _thirds(width).T
    return np.packbits(signs).tobytes() + colours.round().clip(0, 255).astype(np.uint8).tobytes()


def _cosines(length: int) -> np.ndarray:
    angles = np.outer(np.arange(16), np.arange(length) + 0.5) * np.pi / length
    return (np.cos(angles) / length).astype(np.float32)


def _thirds(length: int) -> np.ndarray:
    """Each pixel's weight in the mean of each third."""
    passed = (np.arange(length + 1) * 3 / length - np.arange(3)[:, None]).clip(0, 1)
    return np.diff(passed).astype(np.float32)


def group_copies(hashes: np.ndarray) -> np.ndarray:
    """For each hash, the position of the first that it is a copy of, perhaps by steps."""
    groups = np.arange(len(hashes))
    for first, second in _candidates(hashes["bits"]):
        alike = groups[first] != groups[second]
        for some in np.array_split(np.flatnonzero(alike), len(alike) // _AT_ONCE + 1):
            alike[some] = _are_copies(hashes[first[some]], hashes[second[some]])
        groups = _joined(groups, first[alike], second[alike])
    return groups


def _candidates(bits: np.ndarray) -> Iterator[np.ndarray]:
    """(2, pairs) of positions with nearly the same coarse bits.

    Each round sorts by the bits in another order. Copies differ in few of them, so in most rounds
    they share a long prefix, and in some they are neighbours.
    """
    if not len(bits):
        return
    coarse = np.ascontiguousarray(bits[:, 0])
    rng = np.random.default_rng(0)
    keys, starts = np.empty_like(coarse), range(0, len(bits), _AT_ONCE)
    for number in range(_ROUNDS):
        leading = _shuffling(rng) >> np.uint64(_FINE_BITS_SORTED) << np.uint64(_FINE_BITS_SORTED)
        trailing = _shuffling(rng) >> np.uint64(64 - _FINE_BITS_SORTED)
        for start in starts:
            some = slice(start, start + _AT_ONCE)
            fine = bits[some, 1 + number % 3]
            keys[some] = _shuffled(coarse[some], leading) | _shuffled(fine, trailing)
        order = np.argsort(keys)
        near = [
            _near_neighbours(coarse, order[start : start + _AT_ONCE + _NEIGHBOURS])
            for start in starts
        ]
        yield np.concatenate(near, axis=1)


def _near_neighbours(coarse: np.ndarray, order: np.ndarray) -> np.ndarray:
    in_order, pairs = coarse[order], []
    for distance in range(1, _NEIGHBOURS + 1):
        differing = _count_bits(in_order[distance:] ^ in_order[:-distance])
        places = np.flatnonzero(differing <= _COARSE_BITS)
        pairs.append(order[np.stack([places, places + distance])])
    return np.concatenate(pairs, axis=1)


def _shuffling(rng: np.random.Generator) -> np.ndarray:
    """A random order of 64 bits, as (8, 256): what each value of each byte becomes."""
    places = np.uint64(1) << rng.permutation(64).astype(np.uint64).reshape(8, 8)
    return places @ np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)


def _shuffled(words: np.ndarray, shuffling: np.ndarray) -> np.ndarray:
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(-1, 8)
    shuffled = np.zeros(len(words), np.uint64)
    for number, values in enumerate(shuffling):
        shuffled |= values.take(octets[:, number])
    return shuffled


def _count_bits(words: np.ndarray) -> np.ndarray:
    pairs, nibbles, octets, ones = (np.uint64(n * 0x0101010101010101) for n in (85, 51, 15, 1))
    words = words - (words >> np.uint64(1) & pairs)
    words = (words & nibbles) + (words >> np.uint64(2) & nibbles)
    return ((words + (words >> np.uint64(4)) & octets) * ones) >> np.uint64(56)


def _are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    differing = _count_bits(first["bits"] ^ second["bits"]).sum(axis=1)
    colours = np.abs(first["colours"].astype(np.int16) - second["colours"]).max(axis=1)
    return (differing <= _ALL_BITS) & (colours <= _COLOUR_LEVELS)


def _joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Union-find on arrays. Every entry of `groups` is the lowest position in its group."""
    while (groups[first] != groups[second]).any():
        own, theirs = groups[first], groups[second]
        np.minimum.at(groups, np.maximum(own, theirs), np.minimum(own, theirs))
        while ((roots := groups[groups]) != groups).any():
            groups = roots
    return groups
