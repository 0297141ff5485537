"""Predict one guest's verdicts from samples of its vCPUs.

The guest keeps running, so a process may exit while its page tables are read. A result therefore
counts only if two samples agree on it.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..core.model import Finding, HostBits, MeltdownMode, Reason, State
from .library import Registers, SampleResult, SurveyLibrary
from .model import HAZARDS, GuestSurveyError, Prediction, SurveyReason
from .monitor import GuestMonitor
from .targets import AFFECTED, HAZARD_BITS, REFERENCE_FEATURES

SAMPLE_INTERVAL_SECONDS = 0.01
# The minimum number of samples of each vCPU, whatever the sampling time.
MIN_ROUND_COUNT = 2
# A result that has occurred this often is not a temporary state of the guest.
MAX_REPEAT_COUNT = 8
USER_CPL = 3

# The reason code if no two samples agree. The first result that occurred in any sample applies.
# None represents a sample that may be of a nested guest.
FAILURE_REASONS = {
    SampleResult.NEEDS_PROCESS: SurveyReason.NO_USER_MODE,
    SampleResult.NO_SYSCALL_HANDLER: SurveyReason.NO_SYSCALL_HANDLER,
    SampleResult.PREDICTED: SurveyReason.INCONSISTENT,
    None: SurveyReason.NESTED_GUEST,
    SampleResult.UNMAPPED: SurveyReason.INCONSISTENT,
}
# Further samples do not resolve these results.
FINAL_RESULTS = (SampleResult.NO_SYSCALL_HANDLER, SampleResult.UNMAPPED)

type Predictions = dict[str, Prediction]


@dataclass(frozen=True)
class Predictor:
    """Predicts the verdicts on a host with `host_features`, under the Meltdown mode `mode`."""

    library: SurveyLibrary
    host_features: HostBits
    mode: MeltdownMode

    @property
    def depends_on_guest(self) -> bool:
        return bool(self.host_features & AFFECTED)

    def predict_without_guest(self, reason: SurveyReason | None) -> Predictions:
        """Return the findings that the host determines.

        Each other finding is `unknown` with `reason`, or `pending` if `reason` is None.
        """
        _, findings = self.library.predict_findings(self.host_features, self.mode)
        fallback = (State.UNKNOWN, reason) if reason else (State.PENDING, Reason.NONE)
        return {
            hazard: Prediction(
                None if self.host_features & HAZARD_BITS[hazard] else False,
                *(fallback if finding.state is State.UNKNOWN else _get_reason_pair(finding)),
            )
            for hazard, finding in findings.items()
        }

    def predict_sample(
        self, registers: Registers, monitor: GuestMonitor
    ) -> tuple[SampleResult, Predictions]:
        """Return the result of one sample. The predictions are empty unless it is PREDICTED."""
        affecting_hazards = [name for name in HAZARDS if self.host_features & HAZARD_BITS[name]]
        findings: dict[HostBits, Mapping[str, Finding]] = {}
        reference_features = [REFERENCE_FEATURES[hazard] for hazard in affecting_hazards]
        for features in dict.fromkeys([self.host_features, *reference_features]):
            result, findings[features] = self.library.predict_findings(
                features, self.mode, registers, monitor.read_page
            )
            if result is not SampleResult.PREDICTED:
                return result, {}
        return SampleResult.PREDICTED, {
            hazard: Prediction(
                hazard in affecting_hazards
                and findings[REFERENCE_FEATURES[hazard]][hazard].state is not State.NOT_NEEDED,
                *_get_reason_pair(finding),
            )
            for hazard, finding in findings[self.host_features].items()
        }


def _get_reason_pair(finding: Finding) -> tuple[State, Reason]:
    return finding.state, Reason(finding.reason)


def _sample_vcpus(monitor: GuestMonitor, duration_seconds: float) -> Iterator[Registers | None]:
    """Yield samples of each vCPU in turn, for `duration_seconds` excluding the caller's time."""
    min_sample_count = MIN_ROUND_COUNT * len(monitor.vcpu_paths)
    remaining_seconds = duration_seconds
    for sample_index, vcpu_index in enumerate(itertools.cycle(monitor.vcpu_paths)):
        if sample_index >= min_sample_count and remaining_seconds <= 0:
            return
        start_time = time.monotonic()
        if sample_index:
            time.sleep(SAMPLE_INTERVAL_SECONDS)
        registers = monitor.sample_vcpu(vcpu_index)
        remaining_seconds -= time.monotonic() - start_time
        yield registers


def predict_guest(
    predictor: Predictor, monitor: GuestMonitor, duration_seconds: float
) -> Predictions:
    """Sample the guest for up to `duration_seconds`, and return its prediction for each hazard.

    Raise GuestSurveyError if the samples do not determine it.
    """
    result_counts: Counter[SampleResult | None] = Counter()
    previous_predictions: Predictions = {}
    for registers in _sample_vcpus(monitor, duration_seconds):
        if registers is None:
            result_counts[None] += 1
            continue
        needs_process = result_counts[SampleResult.NEEDS_PROCESS] >= MAX_REPEAT_COUNT
        if needs_process and registers.cpl != USER_CPL:
            continue
        monitor.evict_top_level_tables(registers)
        result, predictions = predictor.predict_sample(registers, monitor)
        result_counts[result] += 1
        if result in FINAL_RESULTS and result_counts[result] == MAX_REPEAT_COUNT:
            break
        if predictions and predictions == previous_predictions:
            return predictions
        if result is SampleResult.UNMAPPED or (predictions and previous_predictions):
            monitor.evict_all_pages()
        previous_predictions = predictions or previous_predictions

    for failure_result, reason in FAILURE_REASONS.items():
        if result_counts[failure_result]:
            raise GuestSurveyError(reason)
    # Every sample was of firmware or a boot loader.
    return predictor.predict_without_guest(None)
