"""The built-in policies' `output_sizes`, in the form that the plan takes."""

from typing import Any

import numpy as np

from wdsloader.geometry.policy import ResizePolicy


def _sizes(policy: ResizePolicy, height: np.ndarray, width: np.ndarray) -> tuple[Any, Any, Any]:
    found = policy.output_sizes(height, width)
    return found.height, found.width, found.content_height * found.content_width


def fitted_content(policy: ResizePolicy, height: np.ndarray, width: np.ndarray) -> np.ndarray:
    return np.array(policy.output_sizes(height, width)[2:])


OUTPUT_SIZES = {
    policy: _sizes for policy in ResizePolicy.__subclasses__() if "wdsloader" in policy.__module__
}
