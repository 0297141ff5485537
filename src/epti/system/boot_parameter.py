"""The value that kvm_intel.epti will have after the next boot."""

import re

from ..core.model import MeltdownMode
from .local_host import LocalHost

# A file masks any file with the same name in the preceding directories.
MODPROBE_DIRECTORIES = ("/usr/lib/modprobe.d", "/usr/local/lib/modprobe.d", "/etc/modprobe.d")
MODE_PATTERN = f"({'|'.join(MeltdownMode)})"


def read_grub_settings(local_host: LocalHost) -> str:
    """Return /etc/default/grub and its drop-in files, concatenated in the order of precedence."""
    drop_in_names = sorted(
        file.name for file in local_host.get_path("/etc/default/grub.d").glob("*.cfg")
    )
    settings_paths = [
        "/etc/default/grub",
        *(f"/etc/default/grub.d/{name}" for name in drop_in_names),
    ]
    return "\n".join(local_host.read_text(file) or "" for file in settings_paths)


def get_boot_parameter(local_host: LocalHost, release: str) -> MeltdownMode:
    """Return kvm_intel.epti for kernel `release`, whose command line overrides modprobe.d."""
    modes = [
        *re.findall(rf"""\bepti=["']?{MODE_PATTERN}\b""", _read_modprobe_options(local_host)),
        *re.findall(
            rf"\bkvm[-_]intel\.epti={MODE_PATTERN}\b", read_command_line(local_host, release)
        ),
    ]
    return MeltdownMode(modes[-1]) if modes else MeltdownMode.AUTO


def _read_modprobe_options(local_host: LocalHost) -> str:
    paths_by_name = {
        file.name: f"{directory}/{file.name}"
        for directory in MODPROBE_DIRECTORIES
        for file in local_host.get_path(directory).glob("*.conf")
    }
    config_text = "\n".join(
        local_host.read_text(paths_by_name[file_name]) or "" for file_name in sorted(paths_by_name)
    )
    pattern = r"^[ \t]*options[ \t]+kvm[-_]intel[ \t]+(.*)"
    return " ".join(re.findall(pattern, config_text.replace("\\\n", ""), re.MULTILINE))


def read_command_line(local_host: LocalHost, release: str) -> str:
    """Return the command line from grub.cfg or, if that is unreadable, from GRUB's settings."""
    grub_config = local_host.read_text("/boot/grub/grub.cfg") or ""
    pattern = rf"^[ \t]*linux[ \t]+\S*vmlinuz-{re.escape(release)}(?:[ \t]+(.*))?$"
    if entry_match := re.search(pattern, grub_config, re.MULTILINE):
        return entry_match[1] or ""

    variables = {"GRUB_CMDLINE_LINUX": "", "GRUB_CMDLINE_LINUX_DEFAULT": ""}
    pattern = r"""^[ \t]*(?:export\s+)?(\w+)=("[^"]*"|'[^']*'|\S*)"""
    for variable_name, value in re.findall(pattern, read_grub_settings(local_host), re.MULTILINE):
        if variable_name in variables:
            is_appended = re.search(rf"\$\{{?{variable_name}\b", value)
            variables[variable_name] = (
                f"{variables[variable_name]} {value}" if is_appended else value
            )
    return " ".join(variables.values())
