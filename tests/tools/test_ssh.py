"""Test the commands over libvirt's SSH transport, with a real sshd and libvirtd on loopback."""

import json
import os
import select
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import libvirt
import pytest
from eptilab.builders import debian, extras
from eptilab.paths import PROJECT_DIR
from eptilab.polling import wait_until
from fake_host import UUID, build_domain_xml

from epti.core.errors import EptiError
from epti.host import next_boot
from epti.virt import ssh

RELEASE = "6.12.1-remote"
SSHD_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {directory}/key
AuthorizedKeysFile {directory}/key.pub
AuthenticationMethods publickey
StrictModes no
PidFile none
SshdSessionPath {openssh}/usr/lib/openssh/sshd-session
SshdAuthPath {openssh}/usr/lib/openssh/sshd-auth
SetEnv PATH={directory}/bin:/usr/bin PYTHONPATH={project}/src
"""
LIBVIRTD_CONFIG = """
auth_unix_ro = "none"
auth_unix_rw = "none"
log_outputs = "4:stderr"
"""
SERVER_SCRIPT = """
mkdir -p /run/sshd /run/libvirt
LIBVIRT_DRIVER_DIR=$PWD libvirtd --daemon --config libvirtd.conf
exec {openssh}/usr/sbin/sshd -D -e -f $PWD/sshd_config
"""


def write_script(path, command):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ssh_host():
    """Yield a host in a sandbox, with its own /boot and the running domain `web`."""
    if os.geteuid():
        pytest.skip("the sshd and the system libvirtd require root")
    openssh = extras.extract_packages("openssh-client", "openssh-server")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        values = {"directory": directory, "openssh": openssh, "port": port, "project": PROJECT_DIR}
        (directory / "sshd_config").write_text(SSHD_CONFIG.format(**values))
        (directory / "libvirtd.conf").write_text(LIBVIRTD_CONFIG)
        (directory / "passwd").write_text("root:*:0:0::/:/bin/sh\nsshd:*:101:65534::/:/bin/false\n")
        (directory / "boot").mkdir()
        (directory / f"boot/vmlinuz-{RELEASE}").touch()
        write_script(directory / "bin/epti", ["python3", "-m", "epti"])
        sandbox = [
            *debian.get_sandbox_prefix(),
            *("--ro-bind", directory / "passwd", "/etc/passwd"),
            *("--ro-bind", directory / "boot", "/boot"),
            *("--setenv", "LD_LIBRARY_PATH", openssh / "usr/lib/x86_64-linux-gnu"),
            *("--chdir", directory, "--"),
        ]
        keygen_options = ["-q", "-t", "ed25519", "-N", "", "-f", "key"]
        subprocess.run([*sandbox, openssh / "usr/bin/ssh-keygen", *keygen_options], check=True)
        host_key = (directory / "key.pub").read_text()
        (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}")
        ssh_options = ["-F", "none", f"-oUserKnownHostsFile={directory}/known_hosts"]
        client = write_script(directory / "ssh", [*sandbox, openssh / "usr/bin/ssh", *ssh_options])

        server_command = [*sandbox, "sh", "-ec", SERVER_SCRIPT.format(**values)]
        server = stack.enter_context(subprocess.Popen(server_command))
        stack.callback(server.kill)
        wait_until(lambda: server.poll() is not None or is_listening(port), "sshd", 120)
        query = f"command={client}&keyfile={directory}/key&no_tty=1"
        uri = f"test+ssh://root@127.0.0.1:{port}/default?{query}"
        connection = libvirt.open(uri)
        stack.callback(connection.close)
        connection.lookupByName("test").destroy()
        connection.lookupByName("test").undefine()
        connection.defineXML(build_domain_xml(name="web", domain_type="test")).create()
        # Two URIs of the host, and one whose login fails.
        uris = [uri, f"{uri}&no_verify=0", uri.replace("root@", "nobody@")]
        (directory / "hosts").write_text("\n".join(uris))
        yield SimpleNamespace(uri=uri, hosts_path=directory / "hosts", connection=connection)


def parse_hosts(result):
    return json.loads(result.out)["hosts"]


@pytest.mark.full
def test_status_and_policy_set_work_over_ssh(ssh_host, epti):
    result = epti("status", "--hosts", ssh_host.hosts_path, "--json", "--timeout", 120)
    hosts = parse_hosts(result)
    assert [[domain["uuid"] for domain in host["domains"]] for host in hosts] == [[UUID], [], []]
    assert (result.status, "Permission denied" in hosts[2]["error"]) == (3, True)
    assert epti("-c", ssh_host.uri, "policy", "set", "web", "--mds", "off", "--config").status == 0
    xml = ssh_host.connection.lookupByName("web").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
    assert 'mds mode="off"' in xml


@pytest.mark.full
def test_next_boot_is_checked_on_the_remote_host(ssh_host, epti):
    result = epti("check", "--next-boot", "--hosts", ssh_host.hosts_path, "--json")
    assert [(host["kernel"], host["lacks"][0]["code"]) for host in parse_hosts(result)] == [
        (RELEASE, "not-installed"),
        (RELEASE, "not-installed"),
        (None, "unreachable"),
    ]
    assert result.status == 2
    result = epti("check", "--next-boot", "--kernel", "6.1 it's", "-c", ssh_host.uri)
    assert (result.status, "kernel 6.1 it's is not installed" in result.err) == (1, True)


@pytest.mark.full
def test_configuration_is_previewed_on_the_remote_host(ssh_host, epti, tmp_path):
    path = tmp_path / "new.toml"
    path.write_text('[minimum]\nmeltdown = "require"\n[[rule]]\nname = "db"\nmds = "clear"\n')
    options = ["--host-config", path, "--hosts", ssh_host.hosts_path]
    result = epti("policy", "validate", "--all", *options, "--json")
    host, alias, failed_host = parse_hosts(result)
    (domain,) = host["domains"]
    assert (result.status, domain["uuid"], domain["outcome"]) == (1, UUID, "refused")
    assert domain["policies"][0]["after"]["meltdown"]["value"] == "require"
    assert [warning["rule"] for warning in host["warnings"]] == ["rule 1"]
    assert (alias["domains"], "Permission denied" in failed_host["error"]) == ([], True)


def test_ssh_command_follows_the_uri():
    uri = "qemu+ssh://ops@[::1]:2222/system?keyfile=/a+b%20c&no_tty=1"
    assert ssh.build_ssh_command(uri, ["--kernel=a b"]) == [
        *("ssh", "-T", "-e", "none", "-p", "2222", "-l", "ops", "-i", "/a+b c"),
        *("-o", "BatchMode=yes", "--", "::1"),
        "cat | epti --json --connect=qemu+unix:///system '--kernel=a b'",
    ]
    with pytest.raises(EptiError, match="requires an SSH URI"):
        ssh.build_ssh_command("qemu+tls://host.invalid/system", [])


def check_with_script(tmp_path, script, timeout_seconds=60):
    """Run the remote next-boot check with `script` in place of ssh."""
    client = write_script(tmp_path / "ssh", ["sh", "-c", script])
    uri = f"qemu+ssh://host.invalid/system?command={client}"
    return next_boot.check_remote_next_boot(uri, None, timeout_seconds)


def test_output_of_a_released_host_is_parsed(tmp_path):
    path = Path(__file__).parent / "released/check-next-boot.json"
    boot_check = check_with_script(tmp_path, f"cat {shlex.quote(str(path))}; exit 2")
    assert (boot_check.kernel, boot_check.exit_status, boot_check.versions) == ("6.12.1", 2, None)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 127", "not installed on the host"),
        ("echo broken >&2; exit 1", "status 1: broken"),
        ("echo Welcome", "cannot parse"),
        ("echo {}", "cannot parse"),
        ("""echo '{"schema_version": 2}'""", "schema_version is 2"),
    ],
)
def test_remote_failure_names_its_cause(tmp_path, script, message):
    with pytest.raises(EptiError, match=message):
        check_with_script(tmp_path, script)


def test_remote_command_times_out(tmp_path):
    with pytest.raises(EptiError, match=r"no response within 0\.1 seconds"):
        check_with_script(tmp_path, "exec sleep 60", 0.1)


def test_ssh_process_of_an_abandoned_thread_is_killed_at_exit(tmp_path):
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    command = ["sh", "-c", f"exec > {fifo_path}; cat; echo started; exec sleep 60"]
    program = (
        "import threading; from epti.virt import ssh;"
        f" arguments = '', {command}, b'', 60;"
        " threading.Thread(target=ssh.run_ssh, args=arguments, daemon=True).start(); input()"
    )
    environment = os.environ | {"PYTHONPATH": str(PROJECT_DIR / "src")}
    with (
        open(os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as fifo,
        subprocess.Popen(
            [sys.executable, "-c", program], stdin=subprocess.PIPE, env=environment
        ) as process,
    ):
        assert select.select([fifo], [], [], 60)[0]
        assert fifo.read() == b"started\n"
        process.communicate(b"\n", 60)
        # The FIFO reaches its end when its only writer exits.
        assert select.select([fifo], [], [], 10)[0]
        assert fifo.read() == b""
