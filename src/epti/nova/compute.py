"""The calls of Nova's API that a live migration needs. They require the role `admin`."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from .cloud import Cloud, CloudError

FINAL_MIGRATION_STATUSES = ("completed", "error", "failed", "cancelled")


@dataclass(frozen=True)
class Server:
    status: str
    # The operation in progress, such as "migrating".
    task_state: str | None
    # libvirt's hostname of the server's host.
    hypervisor_hostname: str | None


@dataclass(frozen=True)
class ComputeService:
    # The name of the host in Nova's API, which can differ from libvirt's hostname.
    host: str
    # "up" or "down", and "enabled" or "disabled".
    state: str
    status: str


@dataclass(frozen=True)
class Migration:
    id: int
    uuid: str
    status: str


class Compute:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    def _find_resource(self, path: str, **query: str) -> Any:
        """Return the body of the reply to GET `path`, or None if the resource does not exist."""
        try:
            return self._cloud.send_request("compute", "GET", path, query=query).body
        except CloudError as error:
            if error.http_status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def find_server(self, uuid: str) -> Server | None:
        if (body := self._find_resource(f"/servers/{uuid}")) is None:
            return None
        server = body["server"]
        return Server(
            server["status"],
            server.get("OS-EXT-STS:task_state"),
            server.get("OS-EXT-SRV-ATTR:hypervisor_hostname"),
        )

    def find_service(self, hypervisor_hostname: str) -> ComputeService | None:
        # Nova matches the pattern as a substring.
        body = self._find_resource(
            "/os-hypervisors/detail", hypervisor_hostname_pattern=hypervisor_hostname
        )
        return next(
            (
                ComputeService(
                    hypervisor["service"]["host"], hypervisor["state"], hypervisor["status"]
                )
                for hypervisor in (body["hypervisors"] if body else ())
                if hypervisor["hypervisor_hostname"] == hypervisor_hostname
            ),
            None,
        )

    def list_live_migrations(self, server_uuid: str) -> list[Migration]:
        """Return the live migrations of the server, the newest first."""
        query = {"instance_uuid": server_uuid, "migration_type": "live-migration"}
        body = self._cloud.send_request("compute", "GET", "/os-migrations", query=query).body
        return [Migration(item["id"], item["uuid"], item["status"]) for item in body["migrations"]]

    def start_live_migration(self, server_uuid: str, host: str) -> str | None:
        """Request a migration to `host`, which Nova's scheduler validates. Return the request ID.

        Nova copies the disks that are not on shared storage.
        """
        body = {"os-migrateLive": {"host": host, "block_migration": "auto"}}
        path = f"/servers/{server_uuid}/action"
        return self._cloud.send_request("compute", "POST", path, body=body).request_id

    def abort_live_migration(self, server_uuid: str, migration_id: int) -> None:
        path = f"/servers/{server_uuid}/migrations/{migration_id}"
        self._cloud.send_request("compute", "DELETE", path)

    def find_failure_cause(self, server_uuid: str, request_id: str) -> str | None:
        """Return the error that Nova recorded for the action `request_id`, or None."""
        body = self._find_resource(f"/servers/{server_uuid}/os-instance-actions/{request_id}")
        events = body["instanceAction"].get("events", ()) if body else ()
        return next((event["details"] for event in events if event.get("details")), None)
