"""Brings wide gamuts to the primaries of sRGB, and PQ and HLG to SDR, after BT.2100 and BT.2408.

Primaries and transfers are given by their codes in ITU-T H.273.
"""

import functools

import numpy as np

from wdsloader.errors import SampleFault

HDR_TRANSFERS = {16: "PQ", 18: "HLG"}

_BT709, _BT2020, _XYZ = 1, 9, 10
_SRGB_TRANSFER = 13
_UNSUPPORTED_TRANSFERS = {8: "linear", 9: "logarithmic", 10: "logarithmic", 17: "SMPTE ST 428"}

_WHITE_NITS = 203.0  # paper white in HDR, which becomes 1.0
_HLG_PEAK_NITS = 1000.0
_KNEE = 0.5  # of white; light below it is kept as it is
_SDR_GAMMA = 2.4  # BT.1886, so that the result matches SDR video of the same scene
_LEVELS = 2**16

_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
# From linear light. Those of standard-definition video are near enough, and players leave them.
_TO_BT709 = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    11: [[1.1575, -0.1550, -0.0025], [-0.0415, 1.0456, -0.0041], [-0.0180, -0.0786, 1.0966]],  # DCI
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0982]],  # Display P3
}


def needs_conversion(primaries: int, transfer: int) -> bool:
    """Whether such levels are not sRGB yet. Raises SampleFault if they can't be made so."""
    if primaries == _XYZ or transfer in _UNSUPPORTED_TRANSFERS:
        name = _UNSUPPORTED_TRANSFERS.get(transfer, "XYZ")
        raise SampleFault(f"has an unsupported colour space: {name}; convert it to sRGB or BT.709")
    return primaries in _TO_BT709 or transfer in HDR_TRANSFERS


def narrow_gamut(levels: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """Uint8 (H, W, 3) of SDR in a wide gamut. Colours that sRGB lacks are clipped."""
    signal = np.arange(256, dtype=np.float32) / 255
    if transfer != _SRGB_TRANSFER:
        light = _to_bt709((signal**_SDR_GAMMA)[levels], primaries).clip(max=1)
        return (light ** (1 / _SDR_GAMMA) * 255 + 0.5).astype(np.uint8)
    table = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = _to_bt709(table[levels], primaries).clip(max=1)
    signal = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return (signal * 255 + 0.5).astype(np.uint8)


def tone_map(signal: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """Uint16 (H, W, 3) of HDR to uint8. The curve is fixed, so a clip can't flicker."""
    light = _light_table(transfer)[signal]
    if HDR_TRANSFERS[transfer] == "HLG":  # a display applies gamma 1.2 to the scene's luminance
        light *= (_mix(light, _BT2020_LUMA) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS))[..., None]
    if primaries in _TO_BT709:
        light = _to_bt709(light, primaries)
    elif primaries != _BT709:  # untagged
        light = _to_bt709(light, _BT2020)
    # Compressing by the brightest channel keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak)[..., None]
    return (light ** (1 / _SDR_GAMMA) * 255 + 0.5).astype(np.uint8)


def _to_bt709(light: np.ndarray, primaries: int) -> np.ndarray:
    rows = np.array(_TO_BT709[primaries], np.float32)
    return np.stack([_mix(light, row) for row in rows], axis=2).clip(0)


def _mix(light: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Not a matrix product, which would start the BLAS library's threads."""
    return light[..., 0] * weights[0] + light[..., 1] * weights[1] + light[..., 2] * weights[2]


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """Linear light by level: for PQ relative to white, for HLG the scene's, from 0 to 1."""
    level = np.linspace(0, 1, _LEVELS)
    if HDR_TRANSFERS[transfer] == "PQ":
        root = level ** (32 / 2523)
        ratio = (root - 3424 / 4096).clip(0) / (2413 / 128 - 2392 / 128 * root)
        light = ratio ** (16384 / 2610) * 10_000 / _WHITE_NITS
    else:
        bright = (np.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(level <= 0.5, level**2 / 3, bright)
    return light.astype(np.float32)
