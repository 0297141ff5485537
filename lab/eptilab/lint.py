"""Run the linters for C and shell, from the lab's root and from the Linux source."""

import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from .builders import debian, modules, qemu_binary
from .cache import lock_path
from .paths import LAB_DIR, PROJECT_DIR
from .process import Command, print_progress

EXTENSION_DIR = PROJECT_DIR / "kvm/eptI"
# The number of files for each checkpatch process. One process runs on each CPU.
CHECKPATCH_BATCH_SIZE = 8

# checkpatch rules that assume the kernel's headers or its memory model.
KERNEL_ONLY_RULES = (
    "ARRAY_SIZE",
    "NEW_TYPEDEFS",
    "PREFER_ALIGNED",
    "PREFER_DEFINED_ATTRIBUTE_MACRO",
    "PREFER_KERNEL_TYPES",
    "PREFER_PACKED",
    "PREFER_PRINTF",
    "PREFER_SECTION",
    "VOLATILE",
)


def list_project_files(*directories: str) -> Iterator[Path]:
    for directory in directories:
        yield from sorted(path for path in (PROJECT_DIR / directory).rglob("*") if path.is_file())


def list_c_files(*directories: str) -> list[Path]:
    return [file for file in list_project_files(*directories) if file.suffix in (".c", ".h", ".S")]


def run_linter(command: Command, pattern: str = ".") -> list[str]:
    """Return the output lines of `command` that match `pattern`, or all lines if it fails."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    lines = result.stdout.splitlines()
    if result.returncode:
        return lines or [f"exit status {result.returncode}"]
    return [line for line in lines if re.search(pattern, line)]


def run_checkpatch(files: list[Path], *options: str) -> list[str]:
    checkpatch_path = modules.get_linux_source() / "scripts/checkpatch.pl"
    common_options = ("--no-tree", "--terse", "--no-summary", "--show-types", "--file")
    commands = [
        debian.wrap_command(checkpatch_path, *common_options, *options, *batch)
        for batch in batched(files, CHECKPATCH_BATCH_SIZE, strict=False)
    ]
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        return [line for lines in executor.map(run_linter, commands) for line in lines]


def check_extension_style() -> list[str]:
    return run_checkpatch(list_c_files("kvm/eptI", "kvm/survey"))


def check_program_style() -> list[str]:
    files = list_c_files("bench", "guest-tools", "lab", "tests")
    return run_checkpatch(files, f"--ignore={','.join(KERNEL_ONLY_RULES)}")


def check_qemu_patch_style() -> list[str]:
    checkpatch_path = qemu_binary.get_source() / "scripts/checkpatch.pl"
    options = ("--terse", "--no-summary", "--no-signoff", f"--root={qemu_binary.get_source()}")
    return run_linter(debian.wrap_command(checkpatch_path, *options, *qemu_binary.list_patches()))


def run_sparse_on_extension() -> list[str]:
    object_files = [f"epti/{file.stem}.o" for file in sorted(EXTENSION_DIR.glob("*.c"))]
    if not object_files:
        return []
    modules.build_modules()
    # Ignore diagnostics in upstream files, even if EPTI's files include them.
    pattern = r"/epti/[^/:]+:\d+:\d+: (warning|error)"
    with lock_path(modules.BUILD_TREE):
        return run_linter(modules.get_kbuild_command("-s", "C=2", *object_files), pattern)


def run_sparse_on_programs() -> list[str]:
    sources = [file for file in list_c_files("bench", "guest-tools", "lab") if file.suffix == ".c"]
    command = ["cgcc", "-no-compile", "-Wno-declaration-after-statement", f"-I{LAB_DIR}/guest"]
    pattern = rf"^{re.escape(str(PROJECT_DIR))}.*(warning|error)"
    # Run sparse once per file, because sparse treats all files of a run as one program.
    return [
        line
        for file in sources
        for line in run_linter(debian.wrap_command(*command, file), pattern)
    ]


def run_shellcheck() -> list[str]:
    scripts = [
        file
        for file in list_project_files(".ci", "bench", "debian", "host", "lab", "scripts", "tests")
        if re.match(rb"#!.*\b(ba)?sh\b", file.read_bytes()[:80])
    ]
    return run_linter(debian.wrap_command("shellcheck", "--format=gcc", *scripts))


def run_linters() -> bool:
    """Print the diagnostics of every linter, and return True if there is no diagnostic."""
    linters = {
        "checkpatch on the extension": check_extension_style,
        "checkpatch on other C": check_program_style,
        "checkpatch on QEMU's patches": check_qemu_patch_style,
        "sparse on the extension": run_sparse_on_extension,
        "sparse on the lab's programs": run_sparse_on_programs,
        "shellcheck": run_shellcheck,
    }
    all_passed = True
    # The linters run concurrently, so that one uses the CPUs while another waits for a download.
    with ThreadPoolExecutor(len(linters)) as executor:
        results = {title: executor.submit(linter) for title, linter in linters.items()}
        for title, result in results.items():
            print_progress(title)
            for line in result.result():
                print(line.replace(f"{PROJECT_DIR}/", ""), flush=True)
                all_passed = False
    return all_passed
