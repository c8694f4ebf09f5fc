"""Tests a GPTQ checkpoint's stated version against its data.

The two versions differ by 1 in every zero point. A layer's mean weight is near 0, so reading it as
the wrong version offsets that mean by one quantization step. An `Estimate` is this offset, signed
so that 0 supports the stated version and 1 the other.
"""

import math
import statistics
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

SAMPLE_ROW_COUNT = 1024
_MIN_ROW_COUNT = 16
_MIN_STANDARD_ERROR = 0.01
_MODEL_ERROR = 0.2  # In steps: a trained layer's mean weight is not exactly 0.
# Log-likelihood ratios of the other version to the stated one.
_CONTRADICTING_RATIO, _DECISIVE_RATIO = 2.5, 9.0
# With more bits, one layer's true mean can be a whole step.
_SINGLE_LAYER_MAX_BITS = 4


class Verdict(Enum):
    STATED = auto()
    OTHER = auto()
    UNDECIDED = auto()  # The data contradict the stated version, but do not prove the other.


class Estimate(NamedTuple):
    offset: float
    standard_error: float
    bits: int

    @property
    def log_likelihood_ratio(self) -> float:
        return (self.offset - 0.5) / self.standard_error**2

    def proves(self, offset: int) -> bool:
        """Whether the true offset is this one of 0 and 1."""
        tolerance = min(_MODEL_ERROR + self.standard_error, 0.5)
        is_decisive = abs(self.log_likelihood_ratio) > _DECISIVE_RATIO
        return is_decisive and abs(self.offset - offset) < tolerance


def _compute_standard_error(samples: Tensor) -> float:
    return max(float(samples.std()) / math.sqrt(len(samples)), _MIN_STANDARD_ERROR)


def estimate_offset(codes: Tensor, zeros: Tensor, bits: int, version: int) -> Estimate | None:
    """`zeros` are read as the stated `version`. Returns None if there are too few rows."""
    if len(codes) < _MIN_ROW_COUNT:
        return None
    code_means = codes.float().mean(1)
    offsets = code_means - zeros.float().mean(1)
    # Codes that are centered in their range are a control variate: their mean is noise in either
    # version, so the part of the offsets that correlates with it is removed.
    noise = code_means - (2**bits - 1) / 2
    if noise.var() > 0 and noise.mean().abs() < 3 * _compute_standard_error(noise):
        covariance = ((offsets - offsets.mean()) * (noise - noise.mean())).mean()
        offsets = offsets - noise * covariance / noise.var(correction=0)
    sign = -1 if version == 1 else 1
    return Estimate(sign * float(offsets.mean()), _compute_standard_error(offsets), bits)


def _pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """An inverse-variance mean, whose error grows if the layers disagree by more than theirs."""
    # Some layers have a true mean of several 8-bit steps, as a fifth of GPT-2's do.
    median = statistics.median_low(x.offset for x in estimates)
    estimates = [x for x in estimates if abs(x.offset - median) < 0.5 + 4 * x.standard_error]
    offsets, weights = [x.offset for x in estimates], [x.standard_error**-2 for x in estimates]
    mean = sum(w * x for w, x in zip(weights, offsets, strict=True)) / sum(weights)
    chi_square = sum(w * (x - mean) ** 2 for w, x in zip(weights, offsets, strict=True))
    dispersion = max(chi_square / max(len(estimates) - 1, 1), 1)
    return Estimate(mean, math.sqrt(dispersion / sum(weights)), max(x.bits for x in estimates))


def evaluate_estimates(estimates: Sequence[Estimate]) -> Verdict:
    if not estimates:
        return Verdict.STATED
    pooled = _pool_estimates(estimates)
    reliable_layers = [
        x for x in estimates if x.bits <= _SINGLE_LAYER_MAX_BITS and x.standard_error < 0.1
    ]
    if pooled.proves(1):
        return Verdict.UNDECIDED if any(x.proves(0) for x in reliable_layers) else Verdict.OTHER
    # Far above 1, the weights have a mean of their own, and say nothing about the version.
    is_nearer_other = 0.5 + _MODEL_ERROR < pooled.offset < 2 + 2 * pooled.standard_error
    is_contradicted = is_nearer_other and pooled.log_likelihood_ratio > _CONTRADICTING_RATIO
    if is_contradicted or any(x.proves(1) for x in reliable_layers):
        return Verdict.UNDECIDED
    return Verdict.STATED
