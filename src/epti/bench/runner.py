"""Boot a guest in one configuration, and measure the selected rows in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from ..core.errors import EptiError
from . import costs, vm, workloads
from .configs import CONFIGS, Config, NotInEffectError
from .kvm import Kvm
from .machines import DEFAULT_MACHINE, MACHINES
from .samples import Boot, Sample
from .workloads import Suite

AFTER_BOOT = "after-boot"
AFTER_MIGRATION = "after-migration"

# RHEL's kernels have no CPU flag "pti", so the words of the Meltdown status count as flags too.
GUEST_INFO_SCRIPT = (
    "cd /sys/devices/system/cpu/vulnerabilities; uname -r;"
    " echo $(grep -m1 ^flags /proc/cpuinfo; tr A-Z a-z < meltdown); cat mds; cd - > /dev/null"
)


@dataclass(frozen=True)
class Selection:
    suites: Sequence[Suite]
    warmup_suites: Sequence[str]

    @classmethod
    def from_patterns(cls, image_directory: Path, patterns: Sequence[str]) -> Self:
        """Select the rows that match a SUITE or SUITE/ROW glob.

        If `patterns` is empty, select all suites that are not optional.
        """
        matched_patterns = set()

        def match_names(*names: str) -> bool:
            matching_patterns = {
                candidate_pattern
                for candidate_pattern in patterns
                for name in names
                if fnmatchcase(name, candidate_pattern)
            }
            matched_patterns.update(matching_patterns)
            return bool(matching_patterns) or not patterns

        all_suites = workloads.load_suites(image_directory / "rows.toml")
        suites = [
            replace(
                candidate_suite,
                rows=[
                    row
                    for row in candidate_suite.rows
                    if match_names(candidate_suite.name, f"{candidate_suite.name}/{row.name}")
                ],
            )
            for candidate_suite in all_suites
            if patterns or not candidate_suite.optional
        ]
        warmup_suites = [name for name in (AFTER_BOOT, AFTER_MIGRATION) if match_names(name)]
        unmatched_patterns = [pattern for pattern in patterns if pattern not in matched_patterns]
        if unmatched_patterns:
            suite_names = ", ".join(
                [*(suite.name for suite in all_suites), AFTER_BOOT, AFTER_MIGRATION]
            )
            raise EptiError(
                f"no row matches '{unmatched_patterns[0]}'; the suites are {suite_names}"
            )
        return cls([suite for suite in suites if suite.rows], warmup_suites)

    def split_by_machine(self) -> dict[str, Self]:
        """Return the selection of each machine that has a row or a warm-up suite to run."""
        selections = {}
        for machine_name in MACHINES:
            suites = [
                replace(suite, rows=rows)
                for suite in self.suites
                if (rows := [row for row in suite.rows if row.machine == machine_name])
            ]
            warmup_suites = self.warmup_suites if machine_name == DEFAULT_MACHINE else ()
            if suites or warmup_suites:
                selections[machine_name] = replace(self, suites=suites, warmup_suites=warmup_suites)
        return selections


@dataclass(frozen=True)
class Runner:
    kvm: Kvm
    image_directory: Path
    selection: Selection
    calibrations: Sequence[str]
    scale: int

    def measure_boot(self, config_name: str) -> Boot:
        """Boot each machine once. Raise NotInEffectError if `config_name` is not in effect."""
        config = CONFIGS[config_name]
        config.check_host(self.kvm.has_epti)
        kernel_release = ""
        samples: list[Sample] = []
        for machine_name, selection in self.selection.split_by_machine().items():
            kernel_release, machine_samples = self._measure_machine(config, machine_name, selection)
            samples += machine_samples
        return Boot(self.kvm.get_cpu_model(), kernel_release, config_name, samples)

    def _measure_machine(
        self, config: Config, machine_name: str, selection: Selection
    ) -> tuple[str, list[Sample]]:
        """Boot `machine_name`, and return its kernel release and the samples of `selection`."""
        # The program that measures the warm-up is the guest's init, which cannot be exempt.
        warmup_suites = () if config.exempt else selection.warmup_suites
        # Warm-up occurs once per boot, so it is measured under the first calibration only.
        cost_environment = costs.format_environment(self.calibrations[0])
        kernel_arguments = config.get_kernel_arguments()
        if AFTER_BOOT in warmup_suites:
            kernel_arguments += ["rdinit=/job/warmup", cost_environment]

        samples: list[Sample] = []
        with vm.boot_guest(
            self.kvm,
            self.image_directory,
            MACHINES[machine_name],
            config.cpu_model,
            config.get_module_parameters(),
            kernel_arguments,
        ) as guest:
            if AFTER_BOOT in warmup_suites:
                samples += self._parse_warmup_samples(
                    AFTER_BOOT, guest.run_script("cat /job/boot.txt")
                )
            # Fault in all guest memory, so that EPT violations do not affect the steady state.
            guest.run_script("probe touch-memory")
            kernel_release = self._verify_config(guest, config)
            samples += self._measure_steady_state(guest, config, selection.suites)
            if AFTER_MIGRATION in warmup_suites:
                output = guest.run_across_migration(f"{cost_environment} warmup wait")
                samples += self._parse_warmup_samples(AFTER_MIGRATION, output)
            self._verify_config(guest, config)
        return kernel_release, samples

    def _verify_config(self, guest: vm.BenchGuest, config: Config) -> str:
        """Check that `config` is in effect, and return the guest's kernel release."""
        if config.exempt:
            self._verify_exemption(guest, config)
        kernel_release, cpu_flags, mds_status = (
            guest.run_script(GUEST_INFO_SCRIPT).strip().splitlines()
        )
        config.check_guest(cpu_flags.split(), mds_status, guest.get_stats())
        return kernel_release

    def _verify_exemption(self, guest: vm.BenchGuest, config: Config) -> None:
        """Raise NotInEffectError unless a command under `config.launcher` runs exempt."""
        guest.run_script(workloads.PAUSE_COMMAND)
        entry_count = guest.get_vcpu_counter("epti_exempt_entries")
        output = guest.run_script(f"{config.launcher} true || true").strip()
        if guest.get_vcpu_counter("epti_exempt_entries") == entry_count:
            raise NotInEffectError(f"`{config.launcher} true` did not run exempt. {output}".strip())

    def _measure_steady_state(
        self, guest: vm.BenchGuest, config: Config, suites: Sequence[Suite]
    ) -> Iterator[Sample]:
        guest.run_script(f"launcher='{config.launcher}'")
        for suite in suites:
            guest.run_script(suite.setup)
            for row in suite.rows:
                yield from workloads.METHODS[suite.method](
                    workloads.Measurement(
                        guest, config, suite.name, row, self.calibrations, self.scale
                    )
                )
            guest.run_script(suite.cleanup)

    def _parse_warmup_samples(self, suite_name: str, output: str) -> Iterator[Sample]:
        for record in workloads.parse_meter_records(output):
            yield workloads.build_per_operation_sample(
                suite_name, record.label, self.calibrations[0], record
            )
