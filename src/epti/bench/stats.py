"""Means over boots, and 95% confidence intervals of values derived from them."""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

# Student's t at 97.5%, by degrees of freedom. A missing key uses the next lower one.
T_975 = {
    **dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228), 1)),
    **{12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.000, 120: 1.980},
}


@dataclass(frozen=True)
class Estimate:
    """A value with its first-order sensitivity to each boot and to each rounding error.

    This preserves the correlation between rows of one boot, and between ratios to one baseline.
    """

    value: float
    # For each set of boots, each boot's deviation from their mean.
    deviations: Mapping[Hashable, Sequence[float]]
    # For each rounded input, the standard deviation that it contributes.
    rounding_errors: Mapping[Hashable, float]

    @classmethod
    def from_boots(cls, values_by_boot: Mapping[int, float], resolution: float = 0) -> Self:
        mean = statistics.fmean(values_by_boot.values())
        deviations = [value - mean for value in values_by_boot.values()]
        # Averaging does not reduce the rounding error if all boots round to the same value.
        return cls(
            mean, {tuple(values_by_boot): deviations}, {object(): resolution / math.sqrt(12)}
        )

    @property
    def ci95(self) -> float | None:
        """The half-width of the interval by Welch's method, or None for fewer than two boots."""
        if any(len(deviations) < 2 for deviations in self.deviations.values()):
            return None
        # For each set of boots: the variance of its mean, and its degrees of freedom.
        terms = []
        for deviations in self.deviations.values():
            boot_count = len(deviations)
            terms.append(
                (
                    sum(deviation * deviation for deviation in deviations)
                    / boot_count
                    / (boot_count - 1),
                    boot_count - 1,
                )
            )
        rounding_variance = sum(error * error for error in self.rounding_errors.values())
        variance = sum(term for term, _ in terms) + rounding_variance
        welch_denominator = sum(term * term / degrees for term, degrees in terms)
        degrees_of_freedom = (
            variance * variance / welch_denominator + 1e-9 if welch_denominator else math.inf
        )
        return T_975[max(key for key in T_975 if key <= degrees_of_freedom)] * math.sqrt(variance)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return propagate_errors(self.value - other.value, [(1, self), (-1, other)])

    def __truediv__(self, other: "Estimate") -> "Estimate":
        ratio = self.value / other.value
        return propagate_errors(ratio, [(1 / other.value, self), (-ratio / other.value, other)])

    def scale(self, factor: float, offset: float = 0) -> "Estimate":
        """Return the estimate of `value * factor + offset`."""
        return propagate_errors(self.value * factor + offset, [(factor, self)])


def propagate_errors(value: float, terms: Iterable[tuple[float, Estimate]]) -> Estimate:
    """Return the estimate of a function's `value`, from pairs of partial derivative and input."""
    deviations: dict[Hashable, Sequence[float]] = {}
    rounding_errors: dict[Hashable, float] = {}
    for derivative, term in terms:
        for boot_indices, term_deviations in term.deviations.items():
            accumulated_deviations = deviations.get(boot_indices) or [0] * len(term_deviations)
            deviations[boot_indices] = [
                partial_sum + derivative * deviation
                for partial_sum, deviation in zip(
                    accumulated_deviations, term_deviations, strict=True
                )
            ]
        for source, sigma in term.rounding_errors.items():
            rounding_errors[source] = rounding_errors.get(source, 0) + derivative * sigma
    return Estimate(value, deviations, rounding_errors)


def compute_geometric_mean(terms: Sequence[Estimate]) -> Estimate:
    mean = statistics.geometric_mean(term.value for term in terms)
    return propagate_errors(mean, [(mean / len(terms) / term.value, term) for term in terms])
