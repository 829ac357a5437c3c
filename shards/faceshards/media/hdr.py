"""Tone mapping of HLG and PQ images (ITU-R BT.2100) to standard dynamic range.

FFmpeg's scaler is not used for this: it either darkens faces by a quarter or clips every highlight.
"""

from functools import cache

import cv2
import numpy as np

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
WHITE_NITS = 203  # BT.2408's reference white
KNEE = 0.7  # fraction of reference white; brighter values are compressed into the remaining range
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def apply_tone_mapping(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Convert 16-bit BT.2020 RGB to 8-bit BT.709. All three channels get the same gain, which preserves hue."""
    luminance = np.maximum(cv2.transform(_build_luminance_table(transfer)[signal], BT2020_TO_BT709), 0)
    peak = np.maximum(np.maximum(luminance[..., 0], luminance[..., 1]), np.maximum(luminance[..., 2], KNEE))
    excess = peak - KNEE
    luminance *= ((KNEE + excess / (1 + excess / (1 - KNEE))) / peak)[..., None]
    return cv2.convertScaleAbs(luminance ** np.float32(1 / 2.4), alpha=255)


@cache
def _build_luminance_table(transfer: int) -> np.ndarray:
    """Return the display luminance of each 16-bit signal value, relative to reference white."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return (nits / WHITE_NITS).astype(np.float32)
