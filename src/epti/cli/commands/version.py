"""The `epti --version` option."""

import click

from ... import __version__
from ...core.output import print_json, print_line
from ...system.kvm_modules import LoadedModules, ModuleVariant, get_loaded_modules
from ...system.local_host import LocalHost
from ...virt.client import is_local_uri
from .options import get_uris, is_json_output


def _format_modules(modules: LoadedModules) -> str:
    if modules.variant is ModuleVariant.EPTI:
        return f"EPTI {modules.version or 'without a version (0.1.0)'}"
    return "stock KVM" if modules.variant else "kvm_intel is not loaded"


def print_versions() -> None:
    """Print the version of the tools and, if all URIs are local, of the loaded modules."""
    modules = get_loaded_modules(LocalHost()) if all(map(is_local_uri, get_uris())) else None
    if is_json_output():
        print_json({"version": __version__, "modules": modules})
        return
    click.echo(f"epti {__version__}")
    print_line(
        f"modules: {_format_modules(modules) if modules else 'unknown; run this on the host'}"
    )
