"""The `epti host` commands."""

import click

from ...core.model import ExitStatus
from ...core.output import print_json, print_line
from ...host import activation
from ...system.kvm_modules import ModuleVariant
from .check import print_next_boot
from .common import get_local_host
from .drain import drain
from .options import connect_option, is_json_output, json_option

VARIANT_LABELS = {ModuleVariant.EPTI: "EPTI's", ModuleVariant.STOCK: "Debian's"}

next_boot_option = click.option(
    "--next-boot",
    is_flag=True,
    help="Only select the modules for the next boot. Guests may keep running.",
)


@click.group(commands=[drain])
@connect_option
@json_option
def host() -> None:
    """Drain a host, and switch its KVM modules."""


@host.command()
@next_boot_option
@connect_option
@json_option
def activate(next_boot: bool) -> ExitStatus:
    """Load EPTI's KVM modules, now and at each boot.

    No guest may be running, unless these modules are already loaded. If they fail to load,
    Debian's are restored. The exit status is then 1, and otherwise that of `check --next-boot`.
    """
    result = _switch_modules(ModuleVariant.EPTI, next_boot)
    if result.next_boot.issues and not is_json_output():
        print_next_boot(result.next_boot)
    return result.next_boot.exit_status


@host.command()
@next_boot_option
@connect_option
@json_option
def rollback(next_boot: bool) -> None:
    """Load Debian's KVM modules, now and at each boot.

    No guest may be running, unless these modules are already loaded.
    """
    _switch_modules(ModuleVariant.STOCK, next_boot)


def _switch_modules(variant: ModuleVariant, next_boot: bool) -> activation.ActivationResult:
    result = activation.switch_modules(get_local_host(), variant, load_now=not next_boot)
    if is_json_output():
        print_json(result)
    elif next_boot:
        print_line(f"{VARIANT_LABELS[variant]} modules are selected for the next boot.")
    else:
        load_state = "are now loaded" if result.has_reloaded else "were already loaded"
        print_line(
            f"{VARIANT_LABELS[variant]} modules {load_state}, and are selected for the next boot."
        )
    return result
