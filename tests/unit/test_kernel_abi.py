"""The host's kernel image is not rebuilt, so the KVM fields that it uses must not move."""

import re
import shutil
from pathlib import Path

from eptilab.builders import debian, modules
from eptilab.process import run_command

SOURCE = Path(__file__).with_name("kernel_abi.c")


def get_field_offsets(build_directory, kbuild_text):
    build_directory.mkdir()
    shutil.copy(SOURCE, build_directory)
    (build_directory / "Kbuild").write_text(kbuild_text)
    header_directory = f"/usr/src/linux-headers-{debian.get_kernel_release()}"
    make_command = [
        *("env", "-u", "MAKEFLAGS"),
        *("make", "-C", header_directory, f"M={build_directory}", "kernel_abi.s"),
    ]
    run_command(debian.wrap_command(*make_command, shared_paths=[build_directory.parent]))
    return dict(
        re.findall(
            r'^\s*\.ascii "->(\S+) \$(\d+)', (build_directory / "kernel_abi.s").read_text(), re.M
        )
    )


def test_patched_headers_preserve_field_offsets_used_by_vmlinux(tmp_path):
    tree = tmp_path / "tree"
    tree.mkdir()
    modules.patch_linux(tree)
    kbuild_text = "obj-m := kernel_abi.o\n"
    stock_offsets = get_field_offsets(tmp_path / "stock", kbuild_text)
    patched_offsets = get_field_offsets(
        tmp_path / "patched",
        f"{kbuild_text}NOSTDINC_FLAGS += -I{tree}/arch/x86/include -I{tree}/include\n",
    )

    # The larger size shows that the patched headers were used.
    assert int(patched_offsets.pop("size")) > int(stock_offsets.pop("size"))
    assert "kvm_vcpu.stat.signal_exits" in stock_offsets
    assert patched_offsets == stock_offsets
