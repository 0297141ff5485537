"""Check whether a host will protect its guests after a reboot."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import EptiError
from ..core.model import ExitStatus, MeltdownMode
from ..core.serialization import deserialize_object, json_keys
from ..status.assessment import parse_module_versions
from ..system.boot_parameter import get_boot_parameter, read_grub_settings
from ..system.kvm_modules import Kernel, ModuleVariant, run_tool
from ..system.local_host import LocalHost
from ..system.module_signing import is_key_trusted, will_enforce_signatures
from ..system.versions import ModuleVersions, read_module_versions
from ..virt import ssh
from .probe_inference import DEFAULT_EMULATOR, resolve_default_mode
from .readiness import POLICY_OFF, HostIssue, Impact, get_issues_exit_status

DKMS_TREE = "/var/lib/dkms/epti"
SOURCE_CHECK_PATTERN = "usr/src/epti-*/host/dkms/check-source"

NOT_INSTALLED = HostIssue(
    "not-installed", Impact.EXPOSES, "EPTI's modules are not installed", "install epti-dkms"
)
NOT_ACTIVATED = HostIssue(
    "not-activated",
    Impact.EXPOSES,
    "EPTI's modules are built, but Debian's would be loaded",
    "epti host activate, or with guests running, epti host activate --next-boot",
)
UNVERIFIED_POLICY = HostIssue(
    "unverified-policy",
    Impact.UNVERIFIED,
    "the default Meltdown mode depends on libvirt's hook, which cannot be read",
    "run this as root",
)
BOOTS_WITH_POLICY_OFF = replace(
    POLICY_OFF,
    problem="the default Meltdown mode would be off",
    remedy="change kvm_intel.epti in modprobe.d or on the kernel's command line, or epti.toml",
)


@json_keys("kernel", "modules", "signatures_enforced", "lacks", "versions", lacks="issues")
@dataclass(frozen=True)
class NextBootCheck:
    kernel: str | None
    modules: ModuleVariant | None
    signatures_enforced: bool | None
    issues: list[HostIssue]
    # The loaded version, and the version that is installed for `kernel`.
    versions: ModuleVersions | None = None

    @property
    def exit_status(self) -> ExitStatus:
        return get_issues_exit_status(self.issues)


def check_next_boot(local_host: LocalHost, release: str | None = None) -> NextBootCheck:
    """Check the kernel `release`, or GRUB's default kernel if `release` is None."""
    if release and release not in list_installed_kernels(local_host):
        raise EptiError(f"kernel {release} is not installed: no /boot/vmlinuz-{release}")
    release = release or get_default_kernel(local_host)
    if release is None:
        problem = "the kernel of the boot loader's default entry cannot be identified"
        issue = HostIssue(
            "unknown-kernel", Impact.UNVERIFIED, problem, "specify the kernel with --kernel"
        )
        return NextBootCheck(None, None, local_host.signatures_enforced, [issue])

    kernel = Kernel(local_host, release)
    variant, issues = kernel.variant, []
    if variant is ModuleVariant.EPTI:
        issues += find_load_issues(kernel)
        if local_host.has_meltdown is not False and (mode := _get_default_mode(kernel)) in (
            MeltdownMode.OFF,
            None,
        ):
            issues.append(BOOTS_WITH_POLICY_OFF if mode else UNVERIFIED_POLICY)
    elif local_host.has_meltdown is not False:
        issues += (
            [NOT_ACTIVATED, *find_load_issues(kernel)]
            if kernel.epti_files
            else [diagnose_missing_modules(kernel)]
        )
    return NextBootCheck(
        release, variant, will_enforce_signatures(kernel), issues, read_module_versions(kernel)
    )


def check_remote_next_boot(uri: str, release: str | None, timeout_seconds: float) -> NextBootCheck:
    """Run `check_next_boot` on the host of the SSH URI `uri`."""
    arguments = ["check", "--next-boot", *([f"--kernel={release}"] if release else [])]
    return ssh.run_remote_command(uri, arguments, _parse_next_boot_check, timeout_seconds)


def _parse_next_boot_check(document: Any) -> NextBootCheck:
    kernel, modules, is_enforced = (
        document[key] for key in ("kernel", "modules", "signatures_enforced")
    )
    return NextBootCheck(
        None if kernel is None else str(kernel),
        None if modules is None else ModuleVariant(modules),
        None if is_enforced is None else bool(is_enforced),
        [
            deserialize_object(HostIssue, {**issue, "impact": Impact(issue["impact"])})
            for issue in document["lacks"]
        ],
        parse_module_versions(document.get("versions")),
    )


def _get_default_mode(kernel: Kernel) -> MeltdownMode | None:
    local_host = kernel.local_host
    config_applies = local_host.is_epti_qemu(DEFAULT_EMULATOR) and local_host.hook_installed
    module_parameter = get_boot_parameter(local_host, kernel.release)
    return resolve_default_mode(local_host, module_parameter, config_applies)


def list_installed_kernels(local_host: LocalHost) -> list[str]:
    """Return the installed kernel releases, newest first, as in GRUB's menu."""
    releases = (
        kernel_path.name.removeprefix("vmlinuz-")
        for kernel_path in local_host.get_path("/boot").glob("vmlinuz-*")
    )
    return sorted(
        releases,
        key=lambda release: [int(component) for component in re.findall(r"\d+", release)],
        reverse=True,
    )


def get_default_kernel(local_host: LocalHost) -> str | None:
    releases = list_installed_kernels(local_host)
    default_entry = _get_grub_default(local_host)
    if default_entry == "0" or default_entry.startswith("gnulinux-simple"):
        # Prefer grub.cfg, which root can read: /boot may contain a partially installed kernel.
        grub_config = local_host.read_text("/boot/grub/grub.cfg") or ""
        menu_releases = re.findall(r"^\s*linux\s+\S*vmlinuz-(\S+)", grub_config, re.MULTILINE)
        return next(
            (release for release in (*menu_releases[:1], *releases) if release in releases), None
        )
    return max((release for release in releases if release in default_entry), key=len, default=None)


def _get_grub_default(local_host: LocalHost) -> str:
    """Return the entry set by `grub-reboot`, or else the configured default."""
    grub_environment = dict(
        re.findall(r"^(\w+)=(.*)", local_host.read_text("/boot/grub/grubenv") or "", re.MULTILINE)
    )
    grub_settings = read_grub_settings(local_host)
    pattern = r"""^\s*(?:export\s+)?GRUB_DEFAULT=(?:"(.*?)"|'(.*?)'|(\S*))"""
    default_entry = "".join(next(reversed(re.findall(pattern, grub_settings, re.MULTILINE)), ()))
    if default_entry == "saved":
        default_entry = grub_environment.get("saved_entry", "")
    return grub_environment.get("next_entry") or default_entry or "0"


def diagnose_missing_modules(kernel: Kernel) -> HostIssue:
    """Return why `kernel` has no EPTI modules. DKMS reports success if it skips a build."""
    local_host, release = kernel.local_host, kernel.release
    check_script = next(local_host.root.glob(SOURCE_CHECK_PATTERN), None)
    if check_script is None:
        return NOT_INSTALLED
    try:
        run_tool(local_host, f"/{check_script.relative_to(local_host.root)}", release)
    except EptiError as error:
        problem = f"DKMS skipped EPTI's modules: {error}"
        remedy = "install the kernel, linux-headers and linux-source-6.12 with the same version"
        return HostIssue("build-skipped", Impact.EXPOSES, problem, remedy)

    retry_command = f"dkms install {check_script.parents[2].name.replace('-', '/', 1)} -k {release}"
    # DKMS keeps this directory only after a failure.
    for log_file in local_host.get_path(DKMS_TREE).glob("[0-9]*/build/make.log"):
        log_path = f"/{log_file.relative_to(local_host.root)}"
        if f"for kernel {release} " in (local_host.read_text(log_path, 1024) or ""):
            problem = f"DKMS failed to build EPTI's modules for Linux {release}"
            return HostIssue(
                "build-failed", Impact.EXPOSES, problem, f"see {log_path}; then {retry_command}"
            )
    problem = f"DKMS has not installed EPTI's modules for Linux {release}"
    return HostIssue("not-built", Impact.EXPOSES, problem, retry_command)


def find_load_issues(kernel: Kernel) -> list[HostIssue]:
    """Return why `kernel` would refuse EPTI's modules and leave the host without KVM."""
    issues_by_code: dict[str, HostIssue] = {}
    epti_files = kernel.epti_files
    for module_name in sorted(kernel.indexed_files | epti_files):
        for issue in _find_module_issues(kernel, module_name, epti_files.get(module_name)):
            issues_by_code.setdefault(issue.code, issue)
    return list(issues_by_code.values())


def _find_module_issues(
    kernel: Kernel, module_name: str, module_path: Path | None
) -> Iterator[HostIssue]:
    rebuild_command = "dpkg-reconfigure epti-dkms"
    try:
        if module_path is None:
            raise EptiError("its file is missing")
        modinfo_output = run_tool(kernel.local_host, "modinfo", module_path)
        modinfo_fields = dict(
            re.findall(r"^(\w+):[ \t]*(.*(?:\n\t.*)*)", modinfo_output, re.MULTILINE)
        )
        if not modinfo_fields.get("vermagic", "").startswith(f"{kernel.release} "):
            raise EptiError(
                f"{module_path} is corrupt, or was not built for Linux {kernel.release}"
            )
    except EptiError as error:
        yield HostIssue(
            "bad-module",
            Impact.REFUSES,
            f"EPTI's {module_name} cannot load: {error}",
            rebuild_command,
        )
        return

    is_enforced = will_enforce_signatures(kernel)
    if is_enforced is False:
        return
    impact = Impact.REFUSES if is_enforced else Impact.UNVERIFIED
    if not modinfo_fields.get("sig_key"):
        problem = "EPTI's modules are not signed, so a kernel that enforces signatures refuses them"
        yield HostIssue(
            "unsigned-module",
            impact,
            problem,
            f"configure a DKMS signing key; then {rebuild_command}",
        )
        return
    signer = modinfo_fields.get("signer", "")
    serial = bytes.fromhex(modinfo_fields["sig_key"].replace(":", ""))
    is_trusted = is_key_trusted(kernel.local_host, signer, serial)
    if is_trusted is None:
        problem = f"cannot determine whether the key '{signer}' is enrolled and not revoked"
        remedy = "run this as root, with efivarfs mounted"
        yield HostIssue("unverified-key", Impact.UNVERIFIED, problem, remedy)
    elif not is_trusted:
        problem = f"EPTI's modules are signed by '{signer}', a key that this host does not trust"
        remedy = (
            "enroll the key with mokutil --import, or configure DKMS with a trusted key; then"
            f" {rebuild_command}"
        )
        yield HostIssue("untrusted-key", impact, problem, remedy)


def check_modules_loadable(kernel: Kernel) -> None:
    """Raise EptiError if EPTI's modules for `kernel` are missing or known not to load."""
    for issue in (
        find_load_issues(kernel) if kernel.epti_files else [diagnose_missing_modules(kernel)]
    ):
        if issue.impact is not Impact.UNVERIFIED:
            raise EptiError(f"{issue.problem} ({issue.code})\n  Remedy: {issue.remedy}")
