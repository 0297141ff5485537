"""Context managers that change a setting of the emulated host and restore it."""

from contextlib import contextmanager

from eptilab.builders import debug_kernel

KVM_PARAMETER_DIRECTORY = "/sys/module/kvm/parameters"
THP_CONTROL = "/sys/kernel/mm/transparent_hugepage/enabled"


@contextmanager
def override_kvm_parameters(host, **values):
    previous_values = {
        name: host.run(f"cat /sys/module/kvm_intel/parameters/{name}").stdout.strip()
        for name in values
    }
    host.set_parameters(**values)
    try:
        yield
    finally:
        host.set_parameters(**previous_values)


def use_kvm_without_epti(host):
    """Return a context manager that loads Debian's KVM modules.

    The debug kernel has no stock modules, so there the context manager sets epti=off.
    """
    if debug_kernel.is_enabled():
        return override_kvm_parameters(host, epti="off")
    return use_kvm_modules(host, "stock")


@contextmanager
def override_host_setting(host, path, value):
    setting_values = host.run(f"cat {path}").stdout.split()
    previous_value = next(
        (setting_value for setting_value in setting_values if setting_value.startswith("[")),
        setting_values[0],
    ).strip("[]")
    host.run(f"echo {value} > {path}")
    try:
        yield
    finally:
        host.run(f"echo {previous_value} > {path}")


@contextmanager
def enter_memory_cgroup(host, cgroup_name):
    """Create the cgroup `cgroup_name`, and yield its directory.

    Host processes that start inside the `with` block belong to that cgroup.
    """
    cgroup_root = "/sys/fs/cgroup"
    host.run(
        f"[ -e {cgroup_root}/cgroup.procs ] || mount -t cgroup2 none {cgroup_root};"
        f" echo +memory > {cgroup_root}/cgroup.subtree_control && mkdir {cgroup_root}/{cgroup_name}"
        f" && echo $PPID > {cgroup_root}/{cgroup_name}/cgroup.procs"
    )
    try:
        yield f"{cgroup_root}/{cgroup_name}"
    finally:
        host.run(f"echo $PPID > {cgroup_root}/cgroup.procs")


@contextmanager
def use_kvm_modules(host, variant, *parameters):
    """Load the KVM modules `variant` with `parameters`, and reload EPTI's modules on exit."""
    host.load_kvm(variant, parameters)
    try:
        yield
    finally:
        host.load_kvm("epti")
