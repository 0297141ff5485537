"""Test data and in-process servers for the tests of the dashboard and the exporter."""

import socket
import threading
from contextlib import contextmanager
from xml.sax.saxutils import escape

from werkzeug.serving import make_server

NAME_WITH_HTML = "<img src=x onerror=alert(1)> \"'&amp;"
TEXT_WITH_HTML = "</td></style><script>alert(2)</script>"


def build_nova_metadata(project, project_id="", instance_name=""):
    return (
        "<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'>"
        f"<name>{escape(instance_name)}</name>"
        f"<owner><project uuid='{project_id}'>{escape(project)}</project></owner></instance>"
    )


def build_vcpu_counters(vcpu_count=1, **counts):
    return {
        f"vcpu.{vcpu_index}.{counter_name}.sum": count
        for vcpu_index in range(vcpu_count)
        for counter_name, count in counts.items()
    }


@contextmanager
def serve_application(application):
    """Serve `application` from a thread, so that it shares the state of libvirt's test driver."""
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()


@contextmanager
def open_unresponsive_host(socket_directory):
    """Yield a libvirt URI whose socket accepts connections and never responds."""
    with socket.create_server(str(socket_directory / "s"), family=socket.AF_UNIX):
        yield f"test+unix:///default?socket={socket_directory}/s"
