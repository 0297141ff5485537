"""A loopback server with scripted replies of Placement and Nova.

test_openstack_services.py runs the commands against the real services.
"""

import logging
import threading
from collections import defaultdict

import flask
import pytest
from support.openstack_client import configure_cloud
from werkzeug.serving import make_server


class FakeOpenStack:
    def __init__(self):
        self.is_trait_defined = False
        # The traits and the generation of each provider. Its UUID equals its name.
        self.traits, self.generations = {}, defaultdict(int)
        # Called before each PUT of traits.
        self.before_update = lambda: None
        # Maps a substring of "METHOD PATH" to the HTTP status with which such requests fail.
        self.failures = {}
        self.servers, self.hypervisors, self.migrations = {}, {}, defaultdict(list)
        # By Nova's host, the successive statuses of a migration to it. The last one repeats.
        self.status_scripts = defaultdict(lambda: ["accepted", "running", "completed"])
        self.actions, self.on_completed = [], lambda uuid, host: None
        self.application = flask.Flask(__name__)
        self.application.route("/<path:path>", methods=["GET", "PUT", "POST", "DELETE"])(
            self.handle_request
        )

    def handle_request(self, path):
        request = flask.request
        for substring, http_status in self.failures.items():
            if substring in f"{request.method} /{path}":
                return {"computeFault": {"message": "scripted\nfailure"}}, http_status
        match path.strip("/").split("/"):
            case ["placement", *segments]:
                return self.handle_placement_request(request, segments)
            case ["compute", "v2.1", *segments]:
                return self.handle_compute_request(request, segments)
        return {}, 404

    def handle_placement_request(self, request, segments):
        match request.method, segments:
            case "GET", []:
                return format_versions("v1.0", "1.0", "1.39")
            case "GET", ["traits"]:
                return {"traits": ["CUSTOM_EPTI_READY"] if self.is_trait_defined else []}
            case "PUT", ["traits", "CUSTOM_EPTI_READY"]:
                self.is_trait_defined = True
                return "", 201
            case "GET", ["resource_providers"]:
                names = self.traits.keys() & {request.args["name"]}
                return {"resource_providers": [{"uuid": name} for name in names]}
            case method, ["resource_providers", name, "traits"]:
                if method == "PUT":
                    self.before_update()
                    if request.json["resource_provider_generation"] != self.generations[name]:
                        return {"errors": [{"detail": "generation conflict"}]}, 409
                    self.set_traits(name, request.json["traits"])
                return {
                    "traits": sorted(self.traits[name]),
                    "resource_provider_generation": self.generations[name],
                }
        return {}, 404

    def set_traits(self, name, traits):
        self.traits[name] = set(traits)
        self.generations[name] += 1

    def add_server(self, uuid, hostname="source", status="ACTIVE", task_state=None):
        self.servers[uuid] = {
            "status": status,
            "OS-EXT-STS:task_state": task_state,
            "OS-EXT-SRV-ATTR:hypervisor_hostname": hostname,
        }

    def add_hypervisor(self, hostname, status="enabled"):
        self.hypervisors[hostname] = {
            "hypervisor_hostname": hostname,
            "state": "up",
            "status": status,
            "service": {"host": f"nova-{hostname}"},
        }

    def handle_compute_request(self, request, segments):
        match request.method, segments:
            case "GET", []:
                return format_versions("v2.1", "2.1", "2.100")
            case "GET", ["servers", uuid] if uuid in self.servers:
                return {"server": self.servers[uuid]}
            case "GET", ["os-hypervisors", "detail"]:
                pattern = request.args["hypervisor_hostname_pattern"]
                if matches := [item for name, item in self.hypervisors.items() if pattern in name]:
                    return {"hypervisors": matches}
            case "GET", ["os-migrations"]:
                return {"migrations": self.advance_migrations(request.args["instance_uuid"])}
            case "POST", ["servers", uuid, "action"]:
                self.actions.append(action := request.json["os-migrateLive"])
                migration = {"id": len(self.actions), "uuid": str(len(self.actions))}
                migration |= {
                    "host": action["host"],
                    "script": [*self.status_scripts[action["host"]]],
                }
                self.migrations[uuid].insert(0, migration)
                return "", 202, {"x-openstack-request-id": "req-1"}
            case "DELETE", ["servers", uuid, "migrations", _]:
                self.migrations[uuid][0]["script"] = ["cancelled"]
                return "", 202
            case "GET", ["servers", _, "os-instance-actions", "req-1"]:
                return {"instanceAction": {"events": [{"details": "No valid host was found."}]}}
        return {"itemNotFound": {"message": "not found"}}, 404

    def advance_migrations(self, uuid):
        for migration in self.migrations[uuid]:
            if migration["script"]:
                migration["status"] = migration["script"].pop(0)
                if migration["status"] == "completed":
                    self.on_completed(uuid, migration["host"].removeprefix("nova-"))
        return self.migrations[uuid]


def format_versions(version_id, min_version, max_version):
    version = {"id": version_id, "status": "CURRENT", "min_version": min_version}
    version |= {"max_version": max_version, "links": [{"rel": "self", "href": flask.request.url}]}
    return {"versions": [version]}


@pytest.fixture
def openstack(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "werkzeug")
    fake = FakeOpenStack()
    server = make_server("127.0.0.1", 0, fake.application)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    configure_cloud(monkeypatch, tmp_path, f"http://127.0.0.1:{server.port}")
    yield fake
    server.shutdown()
    server.server_close()
