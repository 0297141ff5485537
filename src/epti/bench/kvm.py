"""Access to the host's KVM module parameters and VM processes."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import EptiError
from ..system.local_host import VM_FD_TARGET, LocalHost


@dataclass(frozen=True)
class Kvm:
    root: Path = Path("/")

    @property
    def _parameter_directory(self) -> Path:
        return self.root / "sys/module/kvm_intel/parameters"

    @property
    def has_epti(self) -> bool:
        return (self._parameter_directory / "epti").exists()

    def check_usable(self) -> None:
        if not self._parameter_directory.exists():
            raise EptiError("the benchmarks need an Intel host with kvm_intel loaded")
        if self.has_epti and not os.access(self._parameter_directory / "epti", os.W_OK):
            raise EptiError("the benchmarks set parameters of kvm_intel, which needs root")

    def get_cpu_model(self) -> str:
        lines = (self.root / "proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if "model name" in line)

    def find_vm_pids(self) -> set[int]:
        return LocalHost(self.root).find_pids_with_open_files(VM_FD_TARGET)

    @contextmanager
    def override_parameters(
        self, parameter_values: Mapping[str, str], own_pids: Collection[int]
    ) -> Iterator[None]:
        """Set kvm_intel's parameters to `parameter_values` while the caller creates one VM.

        The caller must add that VM's PID to `own_pids`. The parameters also apply to any other VM
        that starts meanwhile and could leave it exposed, so EptiError is raised if another
        VM process exists.
        """
        if not self.has_epti:
            yield
            return
        if other_pids := self.find_vm_pids() - set(own_pids):
            raise EptiError(
                f"process {min(other_pids)} runs a VM, and the benchmarks need exclusive use of KVM"
            )
        with ExitStack() as stack:
            for name, value in parameter_values.items():
                parameter_path = self._parameter_directory / name
                # Older modules lack some parameters. Config.check_guest() detects the effect.
                if not parameter_path.exists():
                    continue
                stack.callback(parameter_path.write_text, parameter_path.read_text())
                parameter_path.write_text(value)
            yield
        if other_pids := self.find_vm_pids() - set(own_pids):
            raise EptiError(
                f"process {min(other_pids)} started a VM while kvm_intel.epti was"
                f" {parameter_values['epti']}; check it with `epti status`"
            )
