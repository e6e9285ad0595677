"""Circular harmonics about a thumbnail's center, which identify a copy that was rotated by any angle."""

import cv2
import numpy as np
from affine import Affine

from roadseg.data.leaks.descriptors import THUMBNAIL_PX
from roadseg.data.leaks.hamming import pack_codes

RING_COUNT = 16
RING_RADII_PX = np.linspace(7, 30, RING_COUNT)
HARMONICS = np.arange(1, 17)
SIGNATURE_BYTES = 2 * RING_COUNT * len(HARMONICS) // 8
SAMPLE_ANGLE_COUNT = 128
SEARCH_ANGLE_COUNT = 360
MIN_ENERGY = 1e-6

_CENTER_PX = THUMBNAIL_PX / 2
_SAMPLES = RING_RADII_PX[:, None] * np.exp(2j * np.pi * np.arange(SAMPLE_ANGLE_COUNT) / SAMPLE_ANGLE_COUNT)
_SAMPLE_MAP = (np.dstack([_SAMPLES.real, _SAMPLES.imag]) + _CENTER_PX - 0.5).astype(np.float32)


def compute_spectrum(texture: np.ndarray) -> np.ndarray:
    """Return the complex harmonics of a thumbnail's `texture`, of shape (ring, harmonic)."""
    rings = cv2.remap(texture.astype(np.float32), _SAMPLE_MAP, None, cv2.INTER_LINEAR)
    rings[np.isnan(rings)] = 0
    return np.fft.rfft(rings)[:, HARMONICS]


def compute_invariant_code(spectrum: np.ndarray) -> np.uint64:
    """Return a 64-bit code of the distribution of energy in `spectrum`, which rotation and reflection preserve."""
    energies = np.log((np.abs(spectrum) ** 2).reshape(8, 2, 8, 2).sum(axis=(1, 3)) + MIN_ENERGY)
    energies -= energies.mean(axis=0)
    energies -= energies.mean(axis=1, keepdims=True)
    return np.uint64(pack_codes(energies.ravel() > 0))


def pack_spectrum(spectrum: np.ndarray) -> np.ndarray:
    """Reduce `spectrum` to the signs of its real and imaginary parts, in `SIGNATURE_BYTES` bytes."""
    return np.packbits(np.array([spectrum.real, spectrum.imag]) > 0)


def unpack_spectra(signatures: np.ndarray) -> np.ndarray:
    """Convert results of `pack_spectrum`, of shape (N, bytes), to spectra of shape (N, ring, harmonic)."""
    signs = 2 * np.unpackbits(signatures, axis=1).astype(np.float32) - 1
    real, imaginary = signs.reshape(-1, 2, RING_COUNT, len(HARMONICS)).swapaxes(0, 1)
    return np.asarray(real + 1j * imaginary)


def find_best_rotation(spectrum: np.ndarray, candidates: np.ndarray) -> tuple[int, float, Affine]:
    """Find the candidate that best matches a spectrum, under any rotation and reflection.

    Args:
        spectrum: The result of `compute_spectrum`.
        candidates: Spectra of shape (N, ring, harmonic).

    Returns:
        The candidate's index, the mean cosine of the phase differences, and the transform from the candidate's
        thumbnail to that of `spectrum`.
    """
    products = np.sign(spectrum) * np.sign(np.array([candidates.conj(), candidates]))  # (reflection, N, ring, harmonic)
    cross_spectra = np.insert(products.sum(axis=2), 0, 0, axis=-1)  # with a zero constant term
    # A matrix product would do the same, but on such small arrays the threads of BLAS cost more than the work.
    correlations = np.fft.irfft(cross_spectra, SEARCH_ANGLE_COUNT, norm="forward") / (2 * spectrum.size)
    is_reflected, index, angle_index = np.unravel_index(correlations.argmax(), correlations.shape)
    transform = (
        Affine.translation(_CENTER_PX, _CENTER_PX)
        @ Affine.rotation(360 * int(angle_index) / SEARCH_ANGLE_COUNT)
        @ Affine.scale(1, -1 if is_reflected else 1)
        @ Affine.translation(-_CENTER_PX, -_CENTER_PX)
    )
    return int(index), float(correlations.max()), transform
