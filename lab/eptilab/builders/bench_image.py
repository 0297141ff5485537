"""Build the guest that `epti bench` boots: a kernel, an initrd with bench/, and a disk."""

import os
import re
import shutil
from pathlib import Path

from ..cache import ensure_cache_entry
from ..paths import BUILD_DIR, CACHE_DIR, PROJECT_DIR
from ..process import Command, run_command, run_step
from . import debian, guest_tools, initrd, kernels, modules, programs

BENCH_DIR = PROJECT_DIR / "bench"
METER_SOURCE = BENCH_DIR / "guest/meter.c"
OUTPUT_DIR = BUILD_DIR / "bench-image"

# The benchmark suites, in execution order.
SUITES = ("lmbench", "micro", "tools", "mixes", "apps", "slow-paths")
KERNEL_MODULE_NAMES = ("virtio_pci", "virtio_blk", "virtio_console", "crc32c_generic", "ext4")

PACKAGES = """
    apache2-utils busybox-static dash e2fsprogs fsmark gzip libc-bin lmbench nginx postgresql-17
    redis-server util-linux
""".split()  # noqa: SIM905

# Only these programs and their libraries are copied to the disk. They are one fifth of the size of
# PACKAGES.
PROGRAM_PATHS = """
    usr/bin/ab usr/bin/chrt usr/bin/dash usr/bin/fs_mark usr/bin/gzip usr/bin/redis-benchmark
    usr/bin/redis-server usr/bin/setpriv usr/sbin/nginx usr/lib/postgresql/17/bin/pg_ctl
    usr/lib/postgresql/17/bin/pgbench usr/lib/postgresql/17/bin/postgres
    usr/lib/lmbench/bin/x86_64-linux-gnu/hello
""".split()  # noqa: SIM905
DYNAMIC_LOADER_PATH = "/usr/lib64/ld-linux-x86-64.so.2"
LMBENCH_DIR = "usr/lib/lmbench/bin/x86_64-linux-gnu"
LMBENCH_PROGRAMS = "ctx mmap pagefault pipe proc sig syscall tcp udp unix".split()  # noqa: SIM905

POSTGRES_UID = "100"
ETC_FILES = {
    "passwd": f"root:x:0:0::/:\npostgres:x:{POSTGRES_UID}:{POSTGRES_UID}::/:\n"
    "nobody:x:65534:65534::/:\n",
    "group": f"root:x:0:\npostgres:x:{POSTGRES_UID}:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost\n",
}

CREATE_DATABASE_SCRIPT = """
PATH=/usr/lib/postgresql/17/bin:$PATH
TZ=GMT initdb -D "$1" --no-locale --auth=trust --no-sync --wal-segsize=4
pg_ctl -D "$1" -o "-k /tmp -h '' -c fsync=off" start
pgbench -h /tmp -i postgres
pg_ctl -D "$1" stop
rm -r "$1/base/1"/* "$1/base/4"/*
"""

PACK_DISK_SCRIPT = f"""
cd "$1"
mkdir -p dev job proc sys tmp usr/lib/postgresql/17/lib var/lib/nginx var/log/nginx var/tmp/lmbench
chmod a+rx var var/lib
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
cp {LMBENCH_DIR}/hello var/tmp/lmbench
cp -r --parents /usr/share/postgresql/17/timezonesets .
cp /usr/bin/busybox usr/bin
ln -s dash usr/bin/sh
ln -s ../lib/postgresql/17/bin/pgbench usr/bin
for applet in $(busybox --list); do
    [ -e "usr/bin/$applet" ] || ln -s busybox "usr/bin/$applet"
done
ldconfig -r .
/usr/sbin/mke2fs -q -t ext4 -b 4096 -O ^metadata_csum_seed \
    -E lazy_itable_init=0,lazy_journal_init=0 -d . ../root.raw 1G
"""


def write_etc_files(root_directory: Path) -> None:
    for file_name, content in ETC_FILES.items():
        (root_directory / "etc" / file_name).write_text(content)


def get_package_root() -> Path:
    """Return a tree with the files of PACKAGES."""

    def extract_packages(output_directory: Path) -> None:
        options = ["--variant=extract", "--components=main,non-free"]
        options.append(f"--include={','.join(PACKAGES)}")
        debian.bootstrap_root("fetching the benchmarks", debian.SUITE, options, output_directory)
        (output_directory / "boot").mkdir(exist_ok=True)
        write_etc_files(output_directory)

    return ensure_cache_entry(
        "bench-packages", [debian.SUITE, *PACKAGES, *ETC_FILES.values()], extract_packages
    )


def wrap_command(*command: str | Path, uid: str = "0") -> Command:
    """Return a command that runs `command` as the user `uid` in the package root.

    The command has no network and a private /tmp.
    """
    sandbox_prefix = debian.get_sandbox_prefix(root_directory=get_package_root())
    sandbox_prefix += ["--unshare-user", "--unshare-net", "--uid", uid, "--gid", uid]
    sandbox_prefix += ["--tmpfs", "/tmp", "--bind", CACHE_DIR, CACHE_DIR]
    return [*sandbox_prefix, "--chdir", "/", "--", *command]


def copy_programs(root_directory: Path) -> None:
    """Copy the benchmark programs and their shared libraries to `root_directory`."""
    program_paths = [
        f"/{path}"
        for path in (*PROGRAM_PATHS, *(f"{LMBENCH_DIR}/lat_{name}" for name in LMBENCH_PROGRAMS))
    ]
    loader_output = "".join(
        run_command(wrap_command(DYNAMIC_LOADER_PATH, "--list", path)) for path in program_paths
    )
    libraries = {f"/usr{path}" for path in re.findall(r"=> (/lib/\S+)", loader_output)}
    run_command(
        wrap_command(
            "busybox",
            "cp",
            "-L",
            "--parents",
            DYNAMIC_LOADER_PATH,
            *program_paths,
            *libraries,
            root_directory,
        )
    )


def build_disk() -> Path:
    """Return the guest's disk, in qcow2 format."""

    def assemble_disk(output_directory: Path) -> None:
        root_directory, raw_image = output_directory / "root", output_directory / "root.raw"
        (root_directory / "etc").mkdir(parents=True)
        write_etc_files(root_directory)
        copy_programs(root_directory)
        shell_prefix = ("busybox", "sh", "-ec")
        create_command = wrap_command(
            *shell_prefix,
            CREATE_DATABASE_SCRIPT,
            "-",
            root_directory / "var/lib/postgresql",
            uid=POSTGRES_UID,
        )
        run_step("creating the benchmarks' database", create_command)
        run_step(
            "packing the benchmarks' disk",
            wrap_command(*shell_prefix, PACK_DISK_SCRIPT, "-", root_directory),
        )
        qcow2_image = output_directory / "root.qcow2"
        run_command(
            debian.wrap_command("qemu-img", "convert", "-O", "qcow2", raw_image, qcow2_image)
        )
        raw_image.unlink()
        shutil.rmtree(root_directory)

    cache_inputs = [
        get_package_root().name,
        *PROGRAM_PATHS,
        *LMBENCH_PROGRAMS,
        CREATE_DATABASE_SCRIPT,
        PACK_DISK_SCRIPT,
    ]
    return ensure_cache_entry("bench-disk", cache_inputs, assemble_disk) / "root.qcow2"


def build_clock_library() -> Path:
    """Return clock.so, which is preloaded into lmbench to scale its clock and count its events."""
    sources = (BENCH_DIR / "lmbench/clock.c", METER_SOURCE)

    def link_library(output_directory: Path) -> None:
        options = (*programs.CFLAGS, "-Werror", "-shared", "-fPIC", "-Wl,-z,now")
        run_command(
            debian.wrap_command("gcc", *options, "-o", output_directory / "clock.so", *sources)
        )

    headers = (METER_SOURCE.with_suffix(".h"), programs.SOURCE_DIR / "oracle.h")
    return ensure_cache_entry("program", [*sources, *headers], link_library) / "clock.so"


def build_guest_files() -> list[Path]:
    """Return the programs and scripts for the guest's /job directory."""
    sources = (
        "guest/measure.c",
        "micro/micro.c",
        "mixes/mix.c",
        "slow-paths/slow-paths.c",
        "warmup/warmup.c",
    )
    shared_sources = (METER_SOURCE, BENCH_DIR / "guest/operation.c")
    return [
        *(
            programs.build_program(
                Path(source).stem, BENCH_DIR / source, *shared_sources, flags=("-Werror",)
            )
            for source in sources
        ),
        build_clock_library(),
        guest_tools.build_program(),
        programs.build_probe(),
        BENCH_DIR / "apps/servers",
    ]


def decompress_kernel(kernel_image: Path) -> Path:
    """Return the vmlinux of the image `kernel_image`.

    A vmlinux boots without KASLR. Decompression in the guest would take half of each boot in the
    emulator.
    """

    def extract_vmlinux(output_directory: Path) -> None:
        script_path = modules.get_linux_source() / "scripts/extract-vmlinux"
        shell_prefix = ("sh", "-c", '"$1" "$2" > "$3"', "-")
        run_command(
            debian.wrap_command(
                *shell_prefix, script_path, kernel_image, output_directory / "vmlinux"
            )
        )

    return ensure_cache_entry("vmlinux", [kernel_image], extract_vmlinux) / "vmlinux"


def build_image(kernel_name: str) -> Path:
    """Return a directory for `epti bench run --image`, with the kernel `kernel_name`.

    A kernel that is not one of Debian's must have the drivers of KERNEL_MODULE_NAMES built in.
    """
    kernel = kernels.find_kernel(kernel_name)
    driver_modules = (
        initrd.resolve_modules(kernel.modules, KERNEL_MODULE_NAMES) if kernel.modules else []
    )
    init_script, guest_files, disk_image = (
        BENCH_DIR / "guest/init",
        build_guest_files(),
        build_disk(),
    )
    # QEMU boots a vmlinux only from Linux 5.0 on, and recognizes a bzImage by its content.
    vmlinux = decompress_kernel(kernel.image) if kernel.modules else kernel.image
    suite_files = [BENCH_DIR / suite_name / "rows.toml" for suite_name in SUITES]

    def assemble_image(output_directory: Path) -> None:
        shutil.copy(vmlinux, output_directory / "vmlinux")
        initrd_content = initrd.build_archive(
            init_script, driver_modules, {f"job/{file.name}": file for file in guest_files}
        )
        (output_directory / "initrd").write_bytes(initrd_content)
        (output_directory / "rows.toml").write_text(
            "\n".join(file.read_text() for file in suite_files)
        )
        os.link(disk_image, output_directory / disk_image.name)

    return ensure_cache_entry(
        "bench-image",
        [kernel.image, str(disk_image), init_script, *driver_modules, *guest_files, *suite_files],
        assemble_image,
    )


def publish_image(kernel_name: str) -> Path:
    """Copy the image for `kernel_name` to OUTPUT_DIR, and return that directory."""
    shutil.copytree(build_image(kernel_name), OUTPUT_DIR, dirs_exist_ok=True)
    return OUTPUT_DIR
