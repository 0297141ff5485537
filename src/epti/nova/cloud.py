"""Requests to OpenStack's services, through the optional dependency openstacksdk."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import __version__
from ..core.errors import EptiError

REQUEST_TIMEOUT_SECONDS = 30
MAX_ERROR_LENGTH = 300
# Ussuri's compute API, which reports why an action failed, and the first Placement API that has
# error codes.
MICROVERSIONS = {"compute": "2.84", "placement": "1.23"}


class CloudError(EptiError):
    """A request to OpenStack failed. `http_status` is None if there was no valid response."""

    code = "openstack"

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


@dataclass(frozen=True)
class Reply:
    body: Any
    request_id: str | None


class Cloud:
    """An authenticated session, which threads may share."""

    def __init__(self, cloud_name: str | None) -> None:
        """Use the entry `cloud_name` of clouds.yaml, or if it is None the OS_* variables."""
        try:
            import openstack
            from keystoneauth1.exceptions import ClientException
            from openstack.exceptions import SDKException
        except ImportError as error:
            raise EptiError(
                "this command requires openstacksdk: install the Debian package"
                f" python3-openstacksdk, or the extra `nova` of EPTI's Python package ({error})"
            ) from error
        # requests raises subclasses of OSError, and ValueError for a body that is not JSON.
        self._error_types = (ClientException, SDKException, OSError, ValueError)
        try:
            self._connection = openstack.connect(
                cloud=cloud_name,
                app_name="epti",
                app_version=__version__,
                api_timeout=REQUEST_TIMEOUT_SECONDS,
            )
        except self._error_types as error:
            raise CloudError(
                f"cannot load the OpenStack credentials: {error}; pass --os-cloud with an entry of"
                " clouds.yaml, or set the OS_* variables"
            ) from error

    def send_request(
        self,
        service_type: str,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
    ) -> Reply:
        """Send a request to `service_type`, a key of MICROVERSIONS. Raise CloudError on failure."""
        description = f"{service_type} API: {method} {path}"
        try:
            response = getattr(self._connection, service_type).request(
                path,
                method,
                params=query,
                json=body,
                microversion=MICROVERSIONS[service_type],
                headers={"Accept": "application/json"},
                skip_cache=True,
            )
            if response.ok:
                return Reply(
                    response.json() if response.content else None,
                    response.headers.get("x-openstack-request-id"),
                )
        except self._error_types as error:
            raise CloudError(f"{description}: {error}") from error
        raise CloudError(
            f"{description}: HTTP {response.status_code}: {_get_error_message(response)}",
            response.status_code,
        )


def _get_error_message(response: Any) -> str:
    try:
        (error,) = response.json().values()
        # Placement returns {"errors": [{"detail": ...}]}, and Nova {KIND: {"message": ...}}.
        message = str(error[0]["detail"] if isinstance(error, list) else error["message"])
    except (AttributeError, LookupError, TypeError, ValueError):
        message = response.reason
    return re.sub(r"\s+", " ", message).strip()[:MAX_ERROR_LENGTH]
