"""Build the programs and archives that tests run in a guest or on the host."""

import tempfile
from pathlib import Path

from eptilab.builders import debian, extras, programs
from eptilab.cache import ensure_cache_entry
from eptilab.process import run_command, run_step

GUEST_PROGRAMS_DIRECTORY = Path(__file__).parent / "guest_programs"
HOST_PROGRAMS_DIRECTORY = Path(__file__).parent / "host_programs"

SELFTESTS_SCRIPT = """
cd "$1"
top=linux-source-6.12
from=$top/tools/testing/selftests
tar -xf /usr/src/$top.tar.xz --wildcards $top/arch/x86/include $top/tools/include \
    $from/x86 $from/lib.mk "$from/kselftest*.h" "$from/vDSO/parse_vdso.*"
mkdir -p files/selftests files/lib files/lib64
make -s -j"$(nproc)" -C $from/x86 OUTPUT="$1/files/selftests" KHDR_INCLUDES= all_32 all_64
strip files/selftests/*
cp -L --parents /lib/ld-linux.so.2 /lib64/ld-linux-x86-64.so.2 files
cp -L --parents /lib32/libc.so.6 /lib32/libm.so.6 /lib32/libgcc_s.so.1 files
cp -L --parents /lib/x86_64-linux-gnu/libc.so.6 /lib/x86_64-linux-gnu/libgcc_s.so.1 files
tar -cf selftests.tar -C files .
rm -r files $top
"""

KEXEC_SCRIPT = """
cd "$1"
libraries=$2/usr/lib/x86_64-linux-gnu
mkdir -p files/bin files/lib files/lib64
cp "$2/usr/sbin/kexec" files/bin
cp "$libraries/ld-linux-x86-64.so.2" files/lib64
cp $(LD_LIBRARY_PATH=$libraries ldd files/bin/kexec | awk '$3 ~ /^\\// { print $3 }') files/lib
tar -cf kexec.tar -C files .
rm -r files
"""


def build_guest_program(name, *flags):
    return programs.build_program(
        name, GUEST_PROGRAMS_DIRECTORY / f"{name}.c", flags=("-Werror", *flags)
    )


def build_guest32():
    """Build a multiboot image for QEMU's -kernel or libvirt's <kernel>. It requires 16 MiB."""
    flags = ("-Werror", "-m32", "-nostdlib", "-Wl,-Ttext-segment=0x100000")
    return programs.build_program("guest32", GUEST_PROGRAMS_DIRECTORY / "guest32.S", flags=flags)


def put_preload_library(host, library_name):
    """Build host_programs/<library_name>.c as a shared library, and copy it to `host`.

    Return the library's file name in the host.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        library_path = Path(temporary_directory) / f"{library_name}.so"
        command = ["gcc", *programs.CFLAGS, "-shared", "-fPIC", "-o", library_path]
        source_path = HOST_PROGRAMS_DIRECTORY / f"{library_name}.c"
        run_command(debian.wrap_command(*command, source_path, shared_paths=[library_path.parent]))
        return host.put(library_path)


def build_selftests_archive():
    """Build a tar archive for the guest's root, with Linux's x86 selftests in /selftests."""

    def compile_selftests(output_directory):
        command = ["env", "-u", "MAKEFLAGS", "sh", "-ec", SELFTESTS_SCRIPT, "-", output_directory]
        run_step("building Linux's x86 selftests", debian.wrap_command(*command))

    cache_inputs = [SELFTESTS_SCRIPT, debian.get_root().name]
    return ensure_cache_entry("selftests", cache_inputs, compile_selftests) / "selftests.tar"


def build_kexec_archive():
    """Build a tar archive for the guest's root, with /bin/kexec and its libraries."""
    package_root = extras.extract_packages("kexec-tools")

    def pack_kexec(output_directory):
        run_command(
            debian.wrap_command("sh", "-ec", KEXEC_SCRIPT, "-", output_directory, package_root)
        )

    return ensure_cache_entry("kexec", [KEXEC_SCRIPT, package_root.name], pack_kexec) / "kexec.tar"
