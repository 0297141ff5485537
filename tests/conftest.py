"""Command-line options and the order of files, for all test directories."""

pytest_plugins = ["support.resume"]

# These tests run only if their directory is given on the command line, as by `make test-packages`.
collect_ignore = ["packages"]

# Parallel workers take the files in this order of node ID prefixes, and then the remaining files.
# The slowest files start first, so that all workers finish at about the same time.
SLOWEST_FIRST = (
    "tests/kvm-unit/",
    "tests/e2e/test_protection.py",
    "tests/e2e/test_bench.py",
    "tests/e2e/test_libvirt_",
    "tests/e2e/",
    "tests/unit/",
)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked 'full'")


def get_start_rank(item):
    ranks = (rank for rank, prefix in enumerate(SLOWEST_FIRST) if item.nodeid.startswith(prefix))
    return next(ranks, len(SLOWEST_FIRST))


def pytest_collection_modifyitems(config, items):
    # The sort is stable, so the tests of one file keep their order.
    items.sort(key=get_start_rank)
    if config.getoption("--full"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]
