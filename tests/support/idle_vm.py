"""Run QEMU without a guest operating system, to test qemu-patches/."""

import itertools
import shlex
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from eptilab import qemu
from eptilab.polling import wait_until_on_host_clock
from eptilab.qmp import Qmp

from support.programs import put_preload_library

POLICY_DIRECTORY = "/run/epti"
MACHINE_OPTIONS = "-nodefaults -display none -S -m 16"
# libvirt passes this option to QEMU.
SANDBOX_OPTION = "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"

vm_ids = itertools.count(1)


def format_policy_file(mode):
    return f"[epti]\nmeltdown={mode}\n"


class PolicyFile:
    def __init__(self, host, content=None, directory=POLICY_DIRECTORY):
        self.host = host
        self.directory = directory
        self.uuid = str(uuid.UUID(int=0xABCDEF << 100 | next(vm_ids)))
        self.path = f"{directory}/{self.uuid}"
        self.option = f"-uuid {self.uuid.upper()}"
        if content is not None:
            self.write(content)

    def write(self, content):
        with tempfile.NamedTemporaryFile() as temporary_file:
            temporary_file.write(content.encode() if isinstance(content, str) else content)
            temporary_file.flush()
            uploaded_name = self.host.put(Path(temporary_file.name), "policy")
        self.replace_using_command(f"install -m 644 {uploaded_name}")

    def replace_using_command(self, command):
        """Run `command` with a temporary path appended, then rename that path to `self.path`."""
        temporary_path = f"{self.directory}/.new"
        self.host.run(
            f"mkdir -p {self.directory} && {command} {temporary_path}"
            f" && mv -T {temporary_path} {self.path}"
        )


class IdleVm:
    def __init__(self, host, command):
        self.host = host
        self.name = f"/tmp/vm-{next(vm_ids)}"
        self.uri = f"unix:{self.name}.migration"
        self.process = host.start(f"exec {command} -qmp unix:{self.name},server=on,wait=off")

    def connect(self):
        self.qmp = Qmp(self.host, self.name)
        self.execute = self.qmp.execute
        self.execute_hmp = self.qmp.execute_hmp

    def query_epti(self):
        return self.execute("query-epti")

    def get_policy(self):
        """Return the Meltdown mode in effect, as KVM reports it, and its source."""
        epti_info = self.query_epti()
        return epti_info["meltdown"]["policy"], epti_info["meltdown-source"]

    def set_policy(self, mode):
        self.execute("epti-set-policy", {"meltdown": mode})

    def get_run_state(self):
        return self.execute("query-status")["status"]

    def wait_until(self, condition, description):
        wait_until_on_host_clock(self.host, condition, description, timeout=20)

    def read_stderr(self):
        # A round trip to the host delivers QEMU's pending output.
        self.host.run("true")
        return self.process.stderr.decode()


def get_state_changes(qmp):
    qmp.execute("query-status")
    return [event["data"] for event in qmp.events if event["event"] == "EPTI_STATE_CHANGED"]


def build_command_line(host, options, accel="kvm", variant="epti", launcher=""):
    return (
        f"{launcher} {qemu.get_program(host, variant)} {MACHINE_OPTIONS} -accel {accel} {options}"
    )


@contextmanager
def start_idle_vm(host, options="", **command_options):
    vm = IdleVm(host, build_command_line(host, options, **command_options))
    try:
        vm.connect()
        yield vm
        vm.qmp.close()
    finally:
        vm.process.kill()
        print(vm.process.wait(check=False).stderr)


def get_start_error(host, options="", **command_options):
    """Start QEMU, assert that it exits with status 1, and return its stderr."""
    command = build_command_line(host, f"{options} -monitor stdio", **command_options)
    result = host.run(f"echo quit | timeout -s KILL 30 sh -c {shlex.quote(command)}", check=False)
    assert result.status == 1, result
    return result.stderr


def get_migration_status(vm):
    return vm.execute("query-migrate").get("status")


def wait_for_migration_end(vm):
    final_statuses = ("completed", "failed", "cancelled", "postcopy-paused")
    vm.wait_until(lambda: get_migration_status(vm) in final_statuses, "the migration")
    return get_migration_status(vm)


def save_vm(vm):
    """Migrate `vm` to a file, and return the file's path."""
    vm.execute("migrate", {"uri": f"file:{vm.name}.image"})
    assert wait_for_migration_end(vm) == "completed"
    return f"{vm.name}.image"


def get_load_error(host, image_path, options="", **command_options):
    with start_idle_vm(host, f"{options} -incoming defer", **command_options) as vm:
        vm.execute("migrate-incoming", {"uri": f"file:{image_path}", "exit-on-error": False})
        assert wait_for_migration_end(vm) == "failed"
        return vm.read_stderr()


def build_preload_launcher(host, library_name):
    """Return a `launcher` that preloads host_programs/<library_name>.c into QEMU."""
    return f"env LD_PRELOAD=./{put_preload_library(host, library_name)}"
