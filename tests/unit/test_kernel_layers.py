"""The extension's objects depend on each other in one direction: the order of its Makefile."""

import re
import subprocess
from collections import defaultdict

import pytest
from eptilab.builders import debian, modules
from eptilab.cache import lock_path
from eptilab.paths import PROJECT_DIR

EXTENSION_DIRECTORY = PROJECT_DIR / "kvm/eptI"
LAYER_ORDER = re.findall(r"(\w+)\.o\b", (EXTENSION_DIRECTORY / "Makefile").read_text())


@pytest.fixture(scope="module")
def dependencies():
    """Map each pair of objects (user, definer) to the symbols that connect them."""
    modules.build_modules()
    paths = [modules.BUILD_TREE / f"arch/x86/kvm/epti/{name}.o" for name in LAYER_ORDER]
    command = debian.wrap_command(
        "nm", "--extern-only", "--print-file-name", "--portability", *paths
    )
    with lock_path(modules.BUILD_TREE):
        output = subprocess.check_output(command, text=True)

    symbols = re.findall(r"(\w+)\.o: (\S+) (\w)", output)
    definers = {symbol: name for name, symbol, kind in symbols if kind != "U"}
    edges = defaultdict(list)
    for name, symbol, kind in symbols:
        if kind == "U" and symbol in definers:
            edges[name, definers[symbol]].append(symbol)
    return dict(edges)


def test_makefile_lists_every_source_once():
    assert sorted(LAYER_ORDER) == sorted(path.stem for path in EXTENSION_DIRECTORY.glob("*.[cS]"))


def test_undefined_symbols_form_no_cycle(dependencies):
    assert "kvm_epti_set_override" in dependencies["frames", "mmu"]

    # Every cycle has at least one edge to a later object.
    upward_edges = {
        (user, definer): symbols
        for (user, definer), symbols in dependencies.items()
        if LAYER_ORDER.index(user) < LAYER_ORDER.index(definer)
    }
    assert upward_edges == {}
