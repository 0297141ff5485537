"""Build the extension's parsers for user space, under ASan and UBSan, and run them."""

import re
import subprocess
from pathlib import Path

from eptilab.builders import debian, extras, modules
from eptilab.cache import ensure_cache_entry
from eptilab.paths import PROJECT_DIR
from eptilab.process import run_command

TEST_DIRECTORY = Path(__file__).resolve().parent
EXTENSION_DIRECTORY = PROJECT_DIR / "kvm/eptI"
TAIL_SOURCES = sorted(TEST_DIRECTORY.glob("tails/*.S"))

PARSER_OBJECTS = re.search(
    r"^epti-parsers := (.*?)\n\n", (EXTENSION_DIRECTORY / "Makefile").read_text(), re.M | re.S
)[1]
PARSER_SOURCES = [
    EXTENSION_DIRECTORY / f"{name}.c"
    for name in re.findall(r"(\w+)\.o", PARSER_OBJECTS)
    if name != "templates"
]
HARNESS_SOURCES = [TEST_DIRECTORY / name for name in ("guest.c", "cpu.c", "run_stubs.c")]
TEMPLATE_SOURCE = EXTENSION_DIRECTORY / "templates.S"

CFLAGS = [
    *("-O1", "-g", "-Wall", "-Werror", "-fno-strict-aliasing"),
    # The min_t() of tools/ casts only the first term of an argument.
    "-Wno-compare-distinct-pointer-types",
]
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The sanitizers resolve source lines with binutils, so llvm-symbolizer is not needed.
SANITIZER_OPTIONS = (
    "external_symbolizer_path=/usr/bin/addr2line:detect_leaks=0:handle_abort=1:print_stacktrace=1"
)


def get_clang_root():
    return extras.extract_packages("clang", "libclang-rt-dev")


def make_clang_command(*command, shared_paths=()):
    usr_bind_options = ["--ro-bind", get_clang_root() / "usr", "/usr"]
    options = [
        word
        for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS")
        for word in ("--setenv", name, SANITIZER_OPTIONS)
    ]
    return [
        *debian.get_sandbox_prefix(shared_paths),
        *usr_bind_options,
        *options,
        "--unsetenv",
        "TMPDIR",
        "--",
        *command,
    ]


def get_include_flags():
    """Return the include flags. Linux's tools/ has user-space versions of its headers."""
    linux_source = modules.get_linux_source()
    system_directories = ("tools/include", "tools/arch/x86/include")
    return [
        *(f"-isystem{linux_source / directory}" for directory in system_directories),
        # decoder.c names the decoder relative to its own location in a Linux tree.
        f"-isystem{linux_source}/arch/x86/kvm/vmx",
        # tools/ has no header for descriptor layouts.
        *(f"-idirafter{linux_source}/arch/x86/include", "-DCONFIG_X86_64"),
        f"-I{EXTENSION_DIRECTORY}",
        f"-I{TEST_DIRECTORY}",
    ]


def compile_object(source, flags):
    headers = [*TEST_DIRECTORY.glob("*.h"), *EXTENSION_DIRECTORY.glob("*.h")]

    def build_object(output_directory):
        arguments = [*get_include_flags(), "-c", source, "-o", output_directory / "object.o"]
        if source.suffix == ".S":
            # Use GNU as, like the kernel module's build.
            run_command(debian.wrap_command("gcc", "-D__ASSEMBLY__", *arguments))
        else:
            run_command(make_clang_command("clang", *CFLAGS, *flags, *arguments))

    toolchain_inputs = [get_clang_root().name, modules.get_linux_source().name, *CFLAGS, *flags]
    inputs = [*toolchain_inputs, source, *sorted(headers), *TAIL_SOURCES]
    return ensure_cache_entry("unit-object", inputs, build_object) / "object.o"


def build_program(*sources, fuzzer=False):
    """Link `sources` with the parsers. With `fuzzer`, instrument the parsers for libFuzzer."""
    coverage_flags = ["-fsanitize=fuzzer-no-link"] if fuzzer else []
    objects = [
        compile_object(TEMPLATE_SOURCE, []),
        *(compile_object(source, [*SANITIZER_FLAGS, *coverage_flags]) for source in PARSER_SOURCES),
        *(compile_object(source, SANITIZER_FLAGS) for source in (*HARNESS_SOURCES, *sources)),
    ]
    flags = [*SANITIZER_FLAGS, "-rdynamic", *(["-fsanitize=fuzzer"] if fuzzer else [])]

    def link_program(output_directory):
        run_command(
            make_clang_command("clang", *flags, *objects, "-o", output_directory / "program")
        )

    return ensure_cache_entry("unit-program", [*flags, *objects], link_program) / "program"


def extract_machine_code(source, temporary_directory):
    binary_path = temporary_directory / f"{source.stem}.bin"
    command = ["objcopy", "-Obinary", "-j.text", compile_object(source, []), binary_path]
    run_command(debian.wrap_command(*command, shared_paths=[temporary_directory]))
    return binary_path.read_bytes()


def run_program(program, *arguments, timeout_seconds, shared_paths=()):
    return subprocess.run(
        make_clang_command(program, *arguments, shared_paths=shared_paths),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout_seconds,
        check=False,
    )
