"""Fixtures for `make test-packages`."""

import shutil

import guide
import pytest
from eptilab import clean_host
from eptilab.builders import debs
from eptilab.cache import ensure_cache_entry
from eptilab.process import print_progress


@pytest.fixture(scope="session")
def installed_root():
    """The root of a clean host after the guide's Install section, which runs without emulation."""
    packages, base_root = (
        sorted(debs.build_packages().glob("*.deb")),
        clean_host.build_base_root(),
    )

    def install_packages(output_directory):
        print_progress("installing the packages, with a DKMS build")
        root = clean_host.copy_root(base_root, output_directory)
        for package in packages:
            shutil.copy(package, root.get_path("/root"))
        root.run(guide.get_script("Install the packages"))

    return ensure_cache_entry(
        "installed-host",
        [base_root.name, guide.get_script("Install the packages"), *packages],
        install_packages,
    )
