"""Which row of an input is which sample of a set.

Rows and samples are paired one to one, on the strongest evidence first. So a sample is known again
after its prompt was mended, its picture edited, its files renamed or the rows reordered.
"""

import numpy as np

from wdsloader.dataset.format.columns import DROPPED, LIVE, PURGED, REMOVED
from wdsloader.dataset.identity.matcher import NEW, Matcher
from wdsloader.geometry.draws import mix

BARRED = -2  # a further copy of a sample that was taken down

_UNCHANGED = (("key", "paths", "media", "text"), ("paths", "media", "text"), ("media", "text"))
# Each begins with what both must have. `number` is the row's, which may have become the key.
_CHANGED = (
    ("key", "media"), ("media", "number"), ("paths", "media"),
    ("key", "text"), ("paths", "text"), ("media",),
)  # fmt: skip
_SAME_NAME = (("key",), ("paths",))


Signs = dict[str, np.ndarray]  # the parts of each one's fingerprint, and its `number`


def match(rows: Signs, samples: Signs, status: np.ndarray, *, is_whole: bool) -> np.ndarray:
    """For each row, its sample's position, or NEW or BARRED.

    An input that `is_whole` is a later state of the set. Any other may be new data that only
    happens to have the same names or pictures, unless most of what it shares is unchanged.
    """
    is_live, is_taken_down = status == LIVE, np.isin(status, (REMOVED, PURGED))
    rows = rows | {"paths": _telling_paths(rows)}
    matcher = Matcher(len(rows["key"]), len(status))

    def pair_on(parts: tuple[str, ...], *groups: np.ndarray) -> int:
        theirs = _codes(samples, parts)
        return sum(matcher.pair(_codes(rows, parts), theirs * group) for group in groups)

    everyone = is_live, is_taken_down, status == DROPPED  # Of two alike, the row keeps the first.
    unchanged = sum(pair_on(parts, *everyone) for parts in _UNCHANGED)
    is_unsure = matcher.partners == NEW
    changed = sum(pair_on(parts, *everyone) for parts in _CHANGED)
    if unchanged or changed or len(status) == 1:  # Else it is other data that is numbered alike.
        changed += sum(pair_on(parts, is_live) for parts in _SAME_NAME)
    if is_whole:  # To lose a new sample under an old name is better than to undo a takedown.
        for parts in _SAME_NAME:
            pair_on(parts, is_taken_down)

    partners = matcher.partners
    if not is_whole and unchanged < changed:
        doubted = np.flatnonzero(is_unsure & (partners >= 0))
        partners[doubted[~is_taken_down[partners[doubted]]]] = NEW
    barred_pictures = np.setdiff1d(samples["media"][is_taken_down], samples["media"][is_live])
    exact = _UNCHANGED[-1]
    is_barred = np.isin(rows["media"], barred_pictures[barred_pictures != 0])
    is_barred |= np.isin(_codes(rows, exact), _codes(samples, exact)[is_taken_down])
    partners[is_barred & (partners == NEW)] = BARRED
    return partners


def _codes(signs: Signs, parts: tuple[str, ...]) -> np.ndarray:
    codes = mix(*(signs[part] for part in parts))
    if parts in _UNCHANGED:  # A sample may be a prompt alone, with no name.
        return codes
    return codes * (signs[parts[0]] != 0)


def _telling_paths(rows: Signs) -> np.ndarray:
    """0 for paths that stand for several pictures, as `image.png` may in every row of a Parquet."""
    firsts = np.unique(mix(rows["paths"], rows["media"]), return_index=True)[1]
    paths, counts = np.unique(rows["paths"][firsts], return_counts=True)
    return rows["paths"] * ~np.isin(rows["paths"], paths[counts > 1])
