"""Test `epti host activate`, `rollback` and `check --next-boot`, on a fake host.

tests/packages runs these commands with the real DKMS, kmod and kernel.
"""

import hashlib
import json
import lzma
import os
import shutil
import signal
import subprocess

import pytest
from fake_host import CPU_SYSFS

from epti.core.errors import EptiError
from epti.system.kvm_modules import SELECTION_FILE, get_module_name
from epti.system.local_host import HOOK_PATH

OLD_RELEASE, NEW_RELEASE = "6.12.99+deb13-amd64", "6.12.100+deb13-amd64"
MODULE_FILE_NAMES = {"kvm": "kvm", "kvm_intel": "kvm-intel", "kvmgt": "kvmgt"}
SECURE_BOOT_PATH = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
MOK_LIST_PATH = "/sys/firmware/efi/mok-variables/MokListRT"
FIRMWARE_KEYS_PATH = "/sys/firmware/efi/efivars/db-d719b2cb-3d3a-4596-a3bc-dad00e67656f"
MOK_REVOCATIONS_PATH = "/sys/firmware/efi/mok-variables/MokListXRT"
FIRMWARE_REVOCATIONS_PATH = FIRMWARE_KEYS_PATH.replace("/db-", "/dbx-")
SHIM_VARIABLE_TEMPLATE = "/sys/firmware/efi/efivars/{}-605dab50-e046-4300-abb6-3dd810dd8b23"


class FakeKmod:
    """Simulates kmod's programs and the kernel's module loader on the fake host's files."""

    def __init__(self, host):
        self.host = host
        self.calls = []
        self.failing_modules = set()
        self.signature = ""
        self.source_error = None
        self.post_depmod_callback = lambda: None
        for module in ("system.kvm_modules", "host.next_boot", "host.activation"):
            host.monkeypatch.setattr(f"epti.{module}.run_tool", self.run_tool)
        shutil.rmtree(host.get_path("/sys/module/kvm_intel"))
        host.write_file("/proc/sys/kernel/osrelease", OLD_RELEASE)
        host.write_file("/usr/src/epti-1.0/host/dkms/check-source", "")
        self.add_kernel(OLD_RELEASE)
        self.modprobe("kvm")
        self.modprobe("kvm_intel")

    def run_tool(self, _local_host, program, *arguments):
        method_name = os.path.basename(program).replace("-", "_")
        self.calls.append(method_name)
        return getattr(self, method_name)(*arguments)

    def add_kernel(self, release, epti_variant="epti"):
        self.host.write_file(f"/boot/vmlinuz-{release}", "")
        self.host.write_file(f"/boot/config-{release}", "# CONFIG_MODULE_SIG_FORCE is not set\n")
        for variant, pattern in (
            ("stock", "kernel/{}.ko.xz"),
            (epti_variant, "updates/dkms/{}.epti.ko.xz"),
        ):
            for file_name in MODULE_FILE_NAMES.values() if variant else ():
                module_file = self.host.get_path(
                    f"/usr/lib/modules/{release}/{pattern.format(file_name)}"
                )
                module_file.parent.mkdir(parents=True, exist_ok=True)
                module_file.write_bytes(lzma.compress(f"<{variant}>".encode()))
        self.depmod(release)

    def depmod(self, release):
        module_directory = self.host.get_path(f"/usr/lib/modules/{release}")
        epti_files = (
            list(module_directory.glob("updates/dkms/*"))
            if self.host.get_path(SELECTION_FILE).exists()
            else []
        )
        module_files = epti_files or module_directory.glob("kernel/*")
        lines = (
            f"{module_file.relative_to(module_directory)}: other.ko\n"
            for module_file in module_files
        )
        (module_directory / "modules.dep").write_text("".join(lines))
        self.post_depmod_callback()

    def modprobe(self, module_name):
        if module_name in self.loaded_modules:
            return
        module_directory = self.host.get_path(f"/usr/lib/modules/{OLD_RELEASE}")
        module_files = (
            line.split(":")[0]
            for line in (module_directory / "modules.dep").read_text().split("\n")
        )
        (module_file,) = (
            module_file
            for module_file in module_files
            if get_module_name(module_file) == module_name
        )
        build_id = lzma.decompress((module_directory / module_file).read_bytes()).decode()
        if (build_id.strip("<>"), module_name) in self.failing_modules:
            raise EptiError(f"could not insert '{module_name}'")
        self.host.write_file(f"/sys/module/{module_name}/notes/.note.gnu.build-id", build_id)
        self.host.write_file(f"/sys/module/{module_name}/refcnt", "0")

    def rmmod(self, module_name):
        assert self.host.get_path(f"/sys/module/{module_name}/refcnt").read_text() == "0"
        shutil.rmtree(self.host.get_path(f"/sys/module/{module_name}"))

    def modinfo(self, module_file):
        return f"vermagic:       {module_file.parents[2].name} SMP\n{self.signature}"

    def check_source(self, _release):
        if self.source_error:
            raise EptiError(self.source_error)

    def sync(self, *_):
        pass

    def start_guest(self, name="web"):
        self.host.write_file("/sys/module/kvm_intel/refcnt", "2")
        self.host.write_file("/proc/77/cmdline", f"qemu\0-name\0guest={name},debug-threads=on\0")
        self.host.get_path("/proc/77/fd").mkdir()
        self.host.get_path("/proc/77/fd/9").symlink_to("anon_inode:kvm-vm")

    @property
    def loaded_modules(self):
        note_paths = self.host.get_path("/sys/module").glob("*/notes/.note.gnu.build-id")
        return {
            note_path.parents[1].name: note_path.read_text().strip("<>") for note_path in note_paths
        }

    @property
    def selected_variant(self):
        return "epti" if self.host.get_path(SELECTION_FILE).exists() else "stock"


def build_module_map(variant):
    return {"kvm": variant, "kvm_intel": variant}


@pytest.fixture
def kmod(fake_host):
    return FakeKmod(fake_host)


@pytest.fixture
def check_next_boot(epti):
    def run_check(*arguments):
        result = epti("check", "--next-boot", "--json", *arguments)
        return result.status, *(issue["code"] for issue in json.loads(result.out)["lacks"])

    return run_check


def test_activate_loads_epti_modules_and_rollback_loads_stock_modules(epti, kmod, check_next_boot):
    assert check_next_boot() == (2, "not-activated")
    assert epti("host", "activate").status == 0
    assert (kmod.loaded_modules, check_next_boot()) == (build_module_map("epti"), (0,))
    assert epti("host", "rollback").status == 0
    assert (kmod.loaded_modules, check_next_boot()) == (
        build_module_map("stock"),
        (2, "not-activated"),
    )


def test_activation_reloads_kvmgt_if_it_was_loaded(epti, kmod):
    kmod.modprobe("kvmgt")
    epti("host", "activate")
    assert kmod.loaded_modules == build_module_map("epti") | {"kvmgt": "epti"}


@pytest.mark.parametrize(
    ("initial_variant", "command"), [("stock", "activate"), ("epti", "rollback")]
)
def test_module_switch_is_refused_while_a_guest_runs(epti, kmod, initial_variant, command):
    if initial_variant == "epti":
        epti("host", "activate")
    kmod.start_guest("web\x1b[2J")
    result = epti("host", command)
    assert result.status == 1
    assert r"KVM is in use by web\x1b[2J (pid 77)" in result.err
    assert (kmod.loaded_modules, kmod.selected_variant) == (
        build_module_map(initial_variant),
        initial_variant,
    )

    assert epti("host", command, "--next-boot").status == 0
    assert kmod.loaded_modules == build_module_map(initial_variant)
    assert kmod.selected_variant != initial_variant


@pytest.mark.parametrize(
    ("sysfs_path", "expected_user"),
    [
        ("/sys/module/kvm/holders/vendor_vgpu", "the module vendor_vgpu"),
        ("/sys/bus/mdev/drivers/intel_vgpu_mdev/a-b", "the virtual GPU a-b"),
    ],
)
def test_module_holders_and_virtual_gpus_block_activation(
    epti, kmod, fake_host, sysfs_path, expected_user
):
    fake_host.write_file(sysfs_path, "")
    assert expected_user in epti("host", "activate").err
    assert kmod.loaded_modules == build_module_map("stock")


def test_guest_start_during_depmod_aborts_activation(epti, kmod, fake_host, check_next_boot):
    kmod.post_depmod_callback = lambda: fake_host.write_file("/sys/module/kvm_intel/refcnt", "1")
    assert epti("host", "activate").status == 1
    assert (kmod.loaded_modules, check_next_boot()) == (
        build_module_map("stock"),
        (2, "not-activated"),
    )


def test_repeated_activation_with_running_guest_fails_only_for_a_new_build(epti, kmod):
    epti("host", "activate")
    kmod.start_guest()
    assert "already loaded" in epti("host", "activate").out
    kmod.add_kernel(OLD_RELEASE, epti_variant="upgraded")
    assert "KVM is in use" in epti("host", "activate").err


@pytest.mark.parametrize("module", ["kvm", "kvm_intel"])
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_failed_load_restores_stock_modules(epti, kmod, module, is_upgrade):
    if is_upgrade:
        epti("host", "activate")
    kmod.add_kernel(OLD_RELEASE, epti_variant="bad")
    kmod.failing_modules = {("bad", module)}
    result = epti("host", "activate")
    assert result.status == 1
    assert f"could not insert '{module}'" in result.err
    assert "The stock modules are loaded" in result.err
    assert (kmod.loaded_modules, kmod.selected_variant) == (build_module_map("stock"), "stock")


def test_failed_rollback_restores_epti_modules(epti, kmod):
    epti("host", "activate")
    kmod.failing_modules = {("stock", "kvm_intel")}
    assert epti("host", "rollback").status == 1
    assert (kmod.loaded_modules, kmod.selected_variant) == (build_module_map("epti"), "epti")


def test_sigint_is_deferred_until_modules_are_loaded(epti, kmod, request):
    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    kmod.post_depmod_callback = lambda: signal.raise_signal(signal.SIGINT)
    assert "interrupted" in epti("host", "activate").err
    assert kmod.loaded_modules == build_module_map("epti")


@pytest.mark.parametrize("uri", ["qemu+tls://other/system", "an-alias"])
@pytest.mark.parametrize(
    "command", ["host activate", "host rollback", "check --next-boot", "bench", "policy validate"]
)
def test_local_commands_reject_a_remote_uri(epti, kmod, command, uri):
    result = epti("-c", uri, *command.split())
    assert (result.status, kmod.calls) == (1, [])
    assert f"must run on the host, but --connect is {uri}" in result.err


def test_next_boot_reports_each_cause_of_missing_modules(epti, kmod, fake_host, check_next_boot):
    epti("host", "activate")
    kmod.add_kernel(NEW_RELEASE, epti_variant=None)
    assert check_next_boot() == (2, "not-built")
    assert check_next_boot("--kernel", OLD_RELEASE) == (0,)
    assert epti("host", "activate").status == 2
    fake_host.write_file(
        "/var/lib/dkms/epti/1.0/build/make.log", f"make.log for kernel {NEW_RELEASE} (x86_64)"
    )
    assert check_next_boot() == (2, "build-failed")
    kmod.source_error = "no headers"
    assert check_next_boot() == (2, "build-skipped")
    shutil.rmtree(fake_host.get_path("/usr/src"))
    assert check_next_boot() == (2, "not-installed")
    fake_host.write_file(f"{CPU_SYSFS}/vulnerabilities/meltdown", "Not affected")
    assert check_next_boot() == (0,)


def test_next_boot_reports_one_missing_module_as_bad_module(epti, kmod, fake_host, check_next_boot):
    epti("host", "activate")
    fake_host.get_path(f"/usr/lib/modules/{OLD_RELEASE}/updates/dkms/kvm-intel.epti.ko.xz").unlink()
    assert check_next_boot() == (2, "bad-module")


@pytest.fixture
def write_certificate(fake_host, tmp_path):
    """Return a function that writes a new DER certificate to `path` and returns its bytes."""

    def run_openssl(path, serial="0xC14243", name="Fleet"):
        command = "openssl req -new -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        options = ["-subj", f"/CN={name}/", "-set_serial", serial, "-keyout", tmp_path / "key"]
        certificate = subprocess.run(
            [*command.split(), "-outform", "DER", *options], capture_output=True, check=True
        ).stdout
        fake_host.write_file(path, "")
        fake_host.get_path(path).write_bytes(certificate)
        return certificate

    return run_openssl


@pytest.fixture
def secure_boot(epti, kmod, fake_host):
    """Activate modules signed by the key C1:42:43 of the signer "Fleet", and enable Secure Boot."""
    epti("host", "activate")
    fake_host.write_file(SECURE_BOOT_PATH, "\x06\0\0\0\x01")
    kmod.signature = "signer:         Fleet\nsig_key:        C1:42:\n\t\t43\n"


def test_secure_boot_requires_a_signature(secure_boot, kmod, check_next_boot):
    kmod.signature = ""
    assert check_next_boot() == (2, "unsigned-module")


@pytest.mark.parametrize("key_store", [MOK_LIST_PATH, FIRMWARE_KEYS_PATH])
def test_secure_boot_requires_an_enrolled_signing_key(
    secure_boot, epti, check_next_boot, write_certificate, key_store
):
    write_certificate(MOK_LIST_PATH, serial="0xC14244")
    assert check_next_boot() == (2, "untrusted-key")
    epti("host", "rollback")
    assert "(untrusted-key)" in epti("host", "activate").err
    write_certificate(key_store)
    assert epti("host", "activate").status == 0


def test_short_serial_number_matches_only_its_certificate(
    secure_boot, kmod, check_next_boot, write_certificate
):
    kmod.signature = "signer:         Fleet\nsig_key:        02\n"
    write_certificate(MOK_LIST_PATH, serial="1")
    write_certificate(FIRMWARE_KEYS_PATH, serial="2", name="Vendor")
    assert check_next_boot() == (2, "untrusted-key")
    write_certificate(MOK_LIST_PATH, serial="2")
    assert check_next_boot() == (0,)


@pytest.mark.parametrize("is_revoked_by_hash", [False, True])
@pytest.mark.parametrize("revocation_list_path", [MOK_REVOCATIONS_PATH, FIRMWARE_REVOCATIONS_PATH])
def test_revoked_key_is_untrusted(
    secure_boot,
    fake_host,
    check_next_boot,
    write_certificate,
    revocation_list_path,
    is_revoked_by_hash,
):
    certificate = write_certificate(MOK_LIST_PATH)
    write_certificate(revocation_list_path, serial="7")
    assert check_next_boot() == (0,)
    # The TBSCertificate is the first element of the certificate's SEQUENCE.
    command = ["openssl", "asn1parse", "-inform", "DER", "-strparse", "4", "-noout", "-out", "-"]
    tbs_certificate = subprocess.check_output(command, input=certificate)
    entry = hashlib.sha256(tbs_certificate).digest() if is_revoked_by_hash else certificate
    fake_host.get_path(revocation_list_path).write_bytes(entry)
    assert check_next_boot() == (2, "untrusted-key")


def test_firmware_key_is_untrusted_if_shim_ignores_db(
    secure_boot, fake_host, check_next_boot, write_certificate
):
    write_certificate(FIRMWARE_KEYS_PATH)
    fake_host.write_file(SHIM_VARIABLE_TEMPLATE.format("MokIgnoreDB"), "\x06\0\0\0\x01")
    assert check_next_boot() == (2, "untrusted-key")


@pytest.mark.parametrize(
    ("path", "variable_name"), [(MOK_LIST_PATH, "MokListRT"), (MOK_REVOCATIONS_PATH, "MokListXRT")]
)
def test_unreadable_list_without_a_copy_is_unknown(
    secure_boot, fake_host, check_next_boot, write_certificate, path, variable_name
):
    write_certificate(MOK_LIST_PATH)
    write_certificate(MOK_REVOCATIONS_PATH, serial="7")
    content = fake_host.get_path(path).read_bytes()
    fake_host.deny_read_access(path)
    assert check_next_boot() == (3, "unverified-key")
    fake_host.get_path(SHIM_VARIABLE_TEMPLATE.format(variable_name)).write_bytes(content)
    assert check_next_boot() == (0,)


def test_enrolled_key_is_unknown_without_the_secure_boot_setting(
    secure_boot, fake_host, check_next_boot, write_certificate
):
    write_certificate(MOK_LIST_PATH)
    fake_host.write_file("/sys/module/module/parameters/sig_enforce", "Y\n")
    fake_host.get_path(SECURE_BOOT_PATH).unlink()
    assert check_next_boot() == (3, "unverified-key")


@pytest.mark.parametrize(
    ("command_line", "build_option", "expected_enforced"),
    [
        ("module.sig_enforce=1", "", True),
        ("quiet module.sig_enforce", "", True),
        ("lockdown=integrity quiet", "", True),
        ("lockdown=confidentiality", "", True),
        ("", "CONFIG_MODULE_SIG_FORCE=y", True),
        ("", "CONFIG_LOCK_DOWN_KERNEL_FORCE_INTEGRITY=y", True),
        ("module.sig_enforce=0", "CONFIG_LOCK_DOWN_KERNEL_FORCE_NONE=y", False),
    ],
)
def test_signature_enforcement_is_determined_for_the_next_kernel(
    epti, kmod, fake_host, check_next_boot, command_line, build_option, expected_enforced
):
    epti("host", "activate")
    kmod.add_kernel(NEW_RELEASE)
    fake_host.write_file("/etc/default/grub", f'GRUB_CMDLINE_LINUX="{command_line}"')
    fake_host.write_file(f"/boot/config-{NEW_RELEASE}", f"CONFIG_MODULE_SIG=y\n{build_option}\n")
    assert check_next_boot() == ((2, "unsigned-module") if expected_enforced else (0,))
    result = json.loads(epti("check", "--next-boot", "--json").out)
    assert result["signatures_enforced"] is expected_enforced


def test_enforcement_is_unknown_for_another_kernel_without_its_config(
    epti, kmod, fake_host, check_next_boot
):
    epti("host", "activate")
    kmod.add_kernel(NEW_RELEASE)
    for release in (OLD_RELEASE, NEW_RELEASE):
        fake_host.get_path(f"/boot/config-{release}").unlink()
    assert check_next_boot() == (3, "unsigned-module")
    assert check_next_boot("--kernel", OLD_RELEASE) == (0,)


@pytest.mark.parametrize(
    ("grub_default", "grub_environment", "expected_release"),
    [
        ("GRUB_DEFAULT=0", "", NEW_RELEASE),
        (f"GRUB_DEFAULT=0\n#GRUB_DEFAULT={OLD_RELEASE}", f"saved_entry={OLD_RELEASE}", NEW_RELEASE),
        (
            "GRUB_DEFAULT=0",
            f"next_entry=gnulinux-advanced-1>gnulinux-{OLD_RELEASE}-advanced-1",
            OLD_RELEASE,
        ),
        (
            "GRUB_DEFAULT=saved # pinned\r\n",
            f"saved_entry=gnulinux-{OLD_RELEASE}-advanced-1",
            OLD_RELEASE,
        ),
        (
            f'GRUB_DEFAULT="Advanced options>Debian GNU/Linux, with Linux {OLD_RELEASE}"',
            "",
            OLD_RELEASE,
        ),
        ("GRUB_DEFAULT='1>2'", "", None),
    ],
)
def test_next_boot_kernel_matches_the_grub_default(
    epti, kmod, fake_host, grub_default, grub_environment, expected_release
):
    kmod.add_kernel(NEW_RELEASE)
    fake_host.write_file("/etc/default/grub", grub_default)
    fake_host.write_file("/boot/grub/grubenv", f"# GRUB Environment Block\n{grub_environment}\n###")
    result = epti("check", "--next-boot", "--json")
    assert json.loads(result.out)["kernel"] == expected_release
    assert result.status == (2 if expected_release else 3)


def test_next_boot_ignores_a_kernel_missing_from_grub_cfg(epti, kmod, fake_host):
    kmod.add_kernel(NEW_RELEASE)
    fake_host.write_file(
        "/boot/grub/grub.cfg", f"menuentry x {{\n\tlinux\t/boot/vmlinuz-{OLD_RELEASE} ro\n}}"
    )
    assert OLD_RELEASE in epti("check", "--next-boot").out
    assert "no /boot/vmlinuz-6.1" in epti("check", "--next-boot", "--kernel", "6.1").err


def test_host_check_reports_activation_and_rollback(epti, kmod):
    def get_activation_facts():
        (host_check,) = json.loads(epti("check", "--json", "-c", "test:///default").out)["hosts"]
        return host_check["facts"]["activated"], host_check["facts"]["rolled_back"]

    assert get_activation_facts() == (False, False)
    epti("host", "activate")
    assert get_activation_facts() == (True, False)
    kmod.start_guest()
    assert epti("host", "rollback").status == 1
    assert get_activation_facts() == (True, False)
    epti("host", "rollback", "--next-boot")
    assert get_activation_facts() == (False, True)
    epti("host", "activate")
    assert get_activation_facts() == (True, False)


MODPROBE_OFF_FILES = {"/etc/modprobe.d/kvm.conf": "options kvm-intel nested=1 \\\n epti=off\n"}
GRUB_OFF_FILES = {"/etc/default/grub": 'GRUB_CMDLINE_LINUX="quiet kvm_intel.epti=off"'}
GRUB_DROP_IN_PATH = "/etc/default/grub.d/kvm.cfg"


@pytest.mark.parametrize(
    ("contents_by_path", "expected_off"),
    [
        (MODPROBE_OFF_FILES, True),
        (GRUB_OFF_FILES, True),
        (
            {"/boot/grub/grub.cfg": f"\tlinux\t/boot/vmlinuz-{OLD_RELEASE} ro kvm-intel.epti=off"},
            True,
        ),
        ({"/etc/epti/epti.toml": "[defaults]\nmeltdown = 'off'"}, True),
        (
            GRUB_OFF_FILES | {GRUB_DROP_IN_PATH: 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX nosmt"'},
            True,
        ),
        (GRUB_OFF_FILES | {GRUB_DROP_IN_PATH: 'GRUB_CMDLINE_LINUX="nosmt"'}, False),
        (MODPROBE_OFF_FILES | {"/etc/modprobe.d/z.conf": "options kvm_intel epti=auto"}, False),
        (
            MODPROBE_OFF_FILES | {"/etc/default/grub": "GRUB_CMDLINE_LINUX=kvm_intel.epti=auto"},
            False,
        ),
        (MODPROBE_OFF_FILES | {"/etc/epti/epti.toml": "[minimum]\nmeltdown = 'auto'"}, False),
        ({"/etc/modprobe.d/kvm.conf": "# options kvm_intel epti=off"}, False),
        ({"/etc/modprobe.d/kvm.conf": "options kvm_intel epti_mds=off"}, False),
    ],
)
def test_next_boot_reports_default_mode_off(
    epti, kmod, check_next_boot, contents_by_path, expected_off
):
    epti("host", "activate")
    for host_path, text in {HOOK_PATH: "", **contents_by_path}.items():
        kmod.host.write_file(host_path, text)
    kmod.host.get_path(HOOK_PATH).chmod(0o755)
    assert check_next_boot() == ((2, "policy-off") if expected_off else (0,))
