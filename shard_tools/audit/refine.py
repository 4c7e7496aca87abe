"""Takes a transform to a fraction of a pixel, and says how well the pictures bear it out.

The picture is cut into cells. Those whose detail matches take part in one weighted fit to the
gradients, so a cell with a single edge counts across that edge only.
"""

from typing import NamedTuple

import numpy as np

from shard_tools.audit.filters import blurred, cells
from shard_tools.audit.transform import NOMINAL_SIDE, Transform

CELL = 16
_LEAST_DETAIL = 0.25  # root mean square, in levels: below it, a cell has nothing to match
_CLEAR_DETAIL = 0.8  # below it, noise may be why a cell doesn't match
_LEAST_MATCH = 0.6  # the correlation of a cell's detail
_LEAST_CELLS = 6
_CELL_ERROR = 0.04  # pixels. Even the sharpest cell is off by this, so a few can't rule the fit.
_OUTLIER = 0.35  # pixels
_STEPS, _SETTLED = 3, 0.25  # at most, and until one moves a corner by fewer pixels than this


class CellFit(NamedTuple):
    transform: Transform
    agreement: float  # the share of the cells with detail that lie where the transform says
    rigidity: float  # the same share of the cells that match at all
    extent: float  # the area over which those cells are spread, where 1 is the whole picture
    error: float  # the standard error at a corner, in pixels at `NOMINAL_SIDE`
    agreeing: np.ndarray  # bool, on the grid of the cells


def detail(plane: np.ndarray) -> np.ndarray:
    """Without the brightness, which edits change, and without the finest grain, which is noise."""
    smooth = blurred(plane)
    return smooth - blurred(blurred(smooth, 2), 3)


class CellGrid:
    """A grey source, cut into cells, against which targets are fitted."""

    def __init__(self, source: np.ndarray) -> None:
        self._size = height, width = source.shape
        self.detail = detail(source)
        down, across = np.gradient(self.detail)
        planes = [cells(plane, CELL) for plane in (across, down, self.detail)]
        self._grid = planes[0].shape[:2]
        rows, columns = np.indices(self._grid).reshape(2, -1) * CELL
        self._corners = rows, columns
        self._planes = np.stack(planes, axis=2).reshape(len(rows), 3, -1)
        products = (self._planes @ self._planes.swapaxes(1, 2)).astype(np.float64)
        self._energy = products[:, 2, 2] + 1e-6
        # A cell's contrast is free, so take from the gradients what a gain would explain too.
        self._along = products[:, :2, 2] / self._energy[:, None]
        self._tensor = products[:, :2, :2] - self._along[:, :, None] * products[:, None, 2, :2]
        u, v = (columns + CELL / 2) / width - 0.5, (rows + CELL / 2) / height - 0.5
        self._places = np.column_stack([u, v])
        self._jacobian = np.zeros((len(u), 2, 4))  # from a motion to each cell's shift in pixels
        self._jacobian[:, 0, 0], self._jacobian[:, 0, 2] = u * width, width
        self._jacobian[:, 1, 1], self._jacobian[:, 1, 3] = v * height, height

    def fit(self, target_detail: np.ndarray, start: Transform) -> CellFit | None:
        """`start` must be right to about a pixel. None if too few cells match."""
        for _ in range(_STEPS):
            fit = self._step(target_detail, start)
            if fit is None or fit.transform.distance(start, self._size) < _SETTLED:
                break
            start = fit.transform
        return fit

    def _step(self, target_detail: np.ndarray, start: Transform) -> CellFit | None:
        """Of Gauss-Newton."""
        warped = cells(start.warp(target_detail, self._size), CELL).reshape(-1, CELL**2)
        products = (self._planes @ warped[:, :, None])[:, :, 0].astype(np.float64)
        energy = np.einsum("np,np->n", warped, warped) + 1e-6
        match = products[:, 2] / np.sqrt(self._energy * energy)
        has_detail = self._inside(start) & (self._energy > _LEAST_DETAIL**2 * CELL**2)
        used = has_detail & (match > _LEAST_MATCH)
        if used.sum() < _LEAST_CELLS:
            return None
        shifts, certainty = self._shifts(products[used], match[used], used)
        motion, weights, covariance = _robust_fit(self._jacobian[used], shifts, certainty)
        agreeing = used.copy()
        agreeing[used] = weights > 0.25
        if agreeing.sum() < _LEAST_CELLS:
            return None
        should_match = used | (has_detail & (self._energy > _CLEAR_DETAIL**2 * CELL**2))
        return CellFit(
            start.corrected(motion),
            agreement=agreeing.sum() / should_match.sum(),
            rigidity=agreeing.sum() / used.sum(),
            extent=float(12 * np.sqrt(abs(np.linalg.det(np.cov(self._places[agreeing].T))))),
            error=self._corner_error(covariance),
            agreeing=agreeing.reshape(self._grid),
        )

    def _inside(self, transform: Transform) -> np.ndarray:
        inside = np.ones(len(self._energy), bool)
        for corner, covered in zip(self._corners, transform.overlap(self._size), strict=True):
            inside &= (corner >= covered.start - 1) & (corner + CELL <= covered.stop + 1)
        return inside

    def _shifts(
        self, products: np.ndarray, match: np.ndarray, used: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's own shift, and the inverse of that shift's covariance."""
        energy, tensor = self._energy[used], self._tensor[used]
        gain = products[:, 2] / energy
        pull = products[:, :2] / gain[:, None] - self._along[used] * energy[:, None]
        # Neighbouring pixels of the detail are alike, so a cell holds few independent values.
        noise = (energy * (1 / match**2 - 1 + 0.01) / (CELL**2 / 16))[:, None, None]
        inverse = np.linalg.inv(tensor + 0.1 * noise * np.eye(2))
        shifts = (inverse @ pull[:, :, None])[:, :, 0]
        return shifts, np.linalg.inv(noise * inverse + _CELL_ERROR**2 * np.eye(2))

    def _corner_error(self, covariance: np.ndarray) -> float:
        height, width = np.array(self._size) * NOMINAL_SIDE / max(self._size)
        variances = covariance.diagonal()
        across = variances[0] / 4 + variances[2] + abs(covariance[0, 2])
        down = variances[1] / 4 + variances[3] + abs(covariance[1, 3])
        return float(np.sqrt(across * width**2 + down * height**2))


def _robust_fit(
    jacobian: np.ndarray, shifts: np.ndarray, certainty: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The motion, each cell's weight in it, and the motion's covariance."""
    weighted = jacobian.swapaxes(1, 2) @ certainty
    normals, pulls = weighted @ jacobian, (weighted @ shifts[:, :, None])[:, :, 0]
    sharpness = np.trace(certainty, axis1=1, axis2=2)
    weights = np.ones(len(shifts))
    for _ in range(4):
        covariance = np.linalg.inv(np.tensordot(weights, normals, 1) + 1e-3 * np.eye(4))
        motion = covariance @ (weights @ pulls)
        misses = shifts - jacobian @ motion
        squares = np.einsum("ni,nij,nj->n", misses, certainty, misses)
        weights = 1 / (1 + squares / (4 + sharpness * _OUTLIER**2 / 4)) ** 2
    scatter = max((weights @ squares) / (2 * weights.sum()), 1)
    return motion, weights, covariance * scatter
