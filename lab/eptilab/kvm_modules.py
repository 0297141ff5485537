"""Select the KVM modules that an emulated host loads, and validate their parameters."""

import re
from collections.abc import Sequence
from pathlib import Path

from .builders import debug_kernel, images, modules
from .builders.initrd import get_module_name
from .errors import LabError

KVM_CHOICES = ("epti", "stock", "none")

# Without APICv, both CPU models deliver interrupts in the same way. The `parameters` of
# resolve_module_parameters can override this default.
KVM_INTEL_DEFAULTS = ("enable_apicv=0",)


def list_module_files(kvm_variant: str) -> list[Path]:
    """Return the module files for `kvm_variant`, one of KVM_CHOICES, in load order."""
    if kvm_variant not in KVM_CHOICES:
        raise LabError(f"kvm '{kvm_variant}' is not one of {', '.join(KVM_CHOICES)}")
    if debug_kernel.is_enabled() and kvm_variant != "none":
        if kvm_variant == "stock":
            raise LabError(
                f"with {debug_kernel.ENABLE_VARIABLE} there is no stock KVM; use epti=off"
            )
        return [debug_kernel.build_kernel() / name for name in debug_kernel.MODULE_DIRECTORIES]
    stock_files = [] if kvm_variant == "none" else images.resolve_debian_modules(["kvm_intel"])
    if kvm_variant != "epti":
        return stock_files
    return [
        modules.build_modules() / file.name if file.stem in modules.MODULE_NAMES else file
        for file in stock_files
    ]


def resolve_module_parameters(kvm_variant: str, parameters: Sequence[str]) -> dict[Path, list[str]]:
    """Map each module file of `kvm_variant` to the items of `parameters` for that module."""
    module_files = {get_module_name(file.name): file for file in list_module_files(kvm_variant)}
    parameters_by_file: dict[Path, list[str]] = {file: [] for file in module_files.values()}
    for parameter in (*(KVM_INTEL_DEFAULTS if module_files else ()), *parameters):
        match = re.fullmatch(r"(?:(kvm|kvm_intel)\.)?(\w+)=(.*)", parameter)
        if not match:
            raise LabError(f"'{parameter}' is not [kvm.|kvm_intel.]NAME=VALUE")
        module_name, parameter_name, value = match[1] or "kvm_intel", match[2], match[3]
        # The kernel logs an unknown parameter, but still loads the module.
        if module_name not in module_files or not has_parameter(
            module_files[module_name], parameter_name
        ):
            raise LabError(
                f"with --kvm={kvm_variant}, {module_name} has no parameter '{parameter_name}'"
            )
        parameters_by_file[module_files[module_name]].append(f"{parameter_name}={value}")
    return parameters_by_file


def has_parameter(module_path: Path, parameter_name: str) -> bool:
    # Search for the symbol, because modinfo omits parameters declared with module_param_cb().
    return f"__param_{parameter_name}\0".encode() in module_path.read_bytes()
