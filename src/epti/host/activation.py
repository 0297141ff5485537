"""Switch the local host's KVM modules, and restore working modules on failure."""

import fcntl
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..core.errors import EptiError
from ..core.serialization import json_keys
from ..system import kvm_modules
from ..system.kvm_modules import MODULE_NAMES, Kernel, ModuleVariant, run_tool
from ..system.local_host import VM_FD_TARGET, LocalHost
from . import next_boot

LOCK_FILE = "/run/epti-activation.lock"
# Marks an intentional rollback to stock modules, for the metrics. The alert rules use the metric's
# history after a reboot has removed the file.
ROLLBACK_MARKER = "/run/epti-rollback"
VENDOR_MODULES = {"vmx": "kvm_intel", "svm": "kvm_amd"}
# Unloading kvmgt would destroy these mediated devices, even if no guest uses them.
VIRTUAL_GPU_PATTERN = "sys/bus/mdev/drivers/intel_vgpu_mdev/*-*"
MAX_LISTED_USERS = 10


@json_keys("modules", "swapped", "next_boot", swapped="has_reloaded")
@dataclass(frozen=True)
class ActivationResult:
    modules: ModuleVariant
    # Whether this command loaded `modules`.
    has_reloaded: bool
    next_boot: next_boot.NextBootCheck


def switch_modules(
    local_host: LocalHost, variant: ModuleVariant, *, load_now: bool
) -> ActivationResult:
    """Select `variant` for all later boots and, if `load_now` is true, load its modules."""
    try:
        with _lock_activation(local_host):
            has_reloaded = (
                _reload_modules(local_host, variant)
                if load_now
                else _select_for_next_boot(local_host, variant)
            )
            if variant is ModuleVariant.STOCK:
                local_host.get_path(ROLLBACK_MARKER).touch()
            else:
                local_host.get_path(ROLLBACK_MARKER).unlink(missing_ok=True)
    except PermissionError as error:
        raise EptiError(f"changing the KVM modules requires root ({error})") from error
    except OSError as error:
        raise EptiError(str(error)) from error
    return ActivationResult(variant, has_reloaded, next_boot.check_next_boot(local_host))


@contextmanager
def _lock_activation(local_host: LocalHost) -> Iterator[None]:
    """Hold the activation lock, with SIGINT, SIGHUP and SIGTERM blocked."""
    with local_host.get_path(LOCK_FILE).open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        previous_mask = signal.pthread_sigmask(
            signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}
        )
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _select_for_next_boot(local_host: LocalHost, variant: ModuleVariant) -> bool:
    if variant is ModuleVariant.EPTI:
        release = (
            next_boot.get_default_kernel(local_host)
            or kvm_modules.get_running_kernel(local_host).release
        )
        next_boot.check_modules_loadable(Kernel(local_host, release))
    with _select_with_rollback(local_host, variant):
        return False


@contextmanager
def _select_with_rollback(local_host: LocalHost, variant: ModuleVariant) -> Iterator[None]:
    """Select `variant`, and restore the previous selection if the block raises."""
    previous_variant = kvm_modules.get_selected_variant(local_host)
    try:
        kvm_modules.select_variant(local_host, variant)
        yield
    except (EptiError, OSError):
        with suppress(EptiError, OSError):
            kvm_modules.select_variant(local_host, previous_variant)
        raise


def _reload_modules(local_host: LocalHost, variant: ModuleVariant) -> bool:
    kernel = kvm_modules.get_running_kernel(local_host)
    if variant is ModuleVariant.EPTI:
        next_boot.check_modules_loadable(kernel)
    module_names = _list_required_modules(local_host)
    if all(_is_loaded(kernel, variant, module_name) for module_name in module_names):
        with _select_with_rollback(local_host, variant):
            return False

    _check_kvm_unused(local_host)
    try:
        with _select_with_rollback(local_host, variant):
            # A guest may have started while depmod ran. If a guest starts after this check, rmmod
            # fails.
            _check_kvm_unused(local_host)
            _unload_modules(local_host)
            _load_modules(local_host, module_names)
    except EptiError as error:
        raise EptiError(
            "\n".join((str(error), *_recover_modules(local_host, module_names)))
        ) from error
    return True


def _recover_modules(local_host: LocalHost, module_names: list[str]) -> Iterator[str]:
    """Load the previously selected modules or, if that fails, the stock modules.

    Yield a message that describes the result.
    """
    if set(module_names) <= set(_list_loaded_modules(local_host)):
        return
    for variant in dict.fromkeys(
        (kvm_modules.get_selected_variant(local_host), ModuleVariant.STOCK)
    ):
        with suppress(EptiError, OSError):
            kvm_modules.select_variant(local_host, variant)
            with suppress(EptiError):
                _unload_modules(local_host)
            _load_modules(local_host, module_names)
            yield f"The {variant} modules are loaded, and selected for the next boot."
            return
    yield "KVM is not loaded. See dmesg."


def _list_loaded_modules(local_host: LocalHost) -> list[str]:
    return [
        module_name
        for module_name in MODULE_NAMES
        if local_host.get_path(f"/sys/module/{module_name}/refcnt").exists()
    ]


def _list_required_modules(local_host: LocalHost) -> list[str]:
    vendor_modules = [
        module_name for flag, module_name in VENDOR_MODULES.items() if flag in local_host.cpu_flags
    ]
    if not vendor_modules:
        raise EptiError("the CPU has no VT-x; enable it in the firmware")
    return [
        module_name
        for module_name in MODULE_NAMES
        if module_name in ("kvm", *vendor_modules, *_list_loaded_modules(local_host))
    ]


def _is_loaded(kernel: Kernel, variant: ModuleVariant, module_name: str) -> bool:
    """Return whether the loaded module `module_name` has the build ID of its `variant` file."""
    module_path = (kernel.epti_files if variant is ModuleVariant.EPTI else kernel.stock_files).get(
        module_name
    )
    build_id = kvm_modules.read_build_id(kernel.local_host, module_name)
    return bool(module_path and build_id and build_id in kvm_modules.read_module_file(module_path))


def _check_kvm_unused(local_host: LocalHost) -> None:
    """Raise EptiError if a VM, an open /dev/kvm or another module holds a reference to KVM."""
    kvm_users = [
        f"the virtual GPU {device.name}" for device in local_host.root.glob(VIRTUAL_GPU_PATTERN)
    ]
    is_in_use = False
    for module_name in _list_loaded_modules(local_host):
        holders = {
            link.name
            for link in local_host.get_path(f"/sys/module/{module_name}/holders").glob("*")
        }
        kvm_users += [f"the module {holder}" for holder in sorted(holders - set(MODULE_NAMES))]
        is_in_use |= int(local_host.read_text(f"/sys/module/{module_name}/refcnt") or 0) > len(
            holders
        )
    if is_in_use:
        kvm_users += _list_kvm_users(local_host) or ["a process that is not visible in /proc"]
    if kvm_users:
        suffix = (
            f", and {len(kvm_users) - MAX_LISTED_USERS} more"
            if len(kvm_users) > MAX_LISTED_USERS
            else ""
        )
        raise EptiError(
            f"KVM is in use by {', '.join(kvm_users[:MAX_LISTED_USERS])}{suffix}\n"
            "Migrate the guests with `epti host drain`, or use --next-boot."
        )


def _list_kvm_users(local_host: LocalHost) -> list[str]:
    """Return the name and PID of each process that uses KVM, whether or not libvirt runs it."""
    kvm_users = []
    for pid in local_host.find_pids_with_open_files("/dev/kvm", VM_FD_TARGET):
        command_line = local_host.read_text(f"/proc/{pid}/cmdline") or ""
        name_match = re.search(r"\0-name\0(?:guest=)?([^,\0]+)", command_line)
        kvm_users.append(
            f"{name_match[1] if name_match else local_host.read_text(f'/proc/{pid}/comm')}"
            f" (pid {pid})"
        )
    return sorted(kvm_users)


def _unload_modules(local_host: LocalHost) -> None:
    for module_name in reversed(_list_loaded_modules(local_host)):
        run_tool(local_host, "rmmod", module_name)


def _load_modules(local_host: LocalHost, module_names: list[str]) -> None:
    for module_name in module_names:
        run_tool(local_host, "modprobe", module_name)
