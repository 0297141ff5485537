"""Serve Nova's API and Placement on loopback. Runs in the environment of requirements.txt.

The API, conductor, scheduler, compute manager and Placement are OpenStack's own code, on SQLite.
Nova's test fixtures replace the hypervisor driver, Keystone, Glance and Neutron.

Usage: control_plane.py DIRECTORY. The port is written to DIRECTORY/port.
"""

import logging
import os
import sys
import traceback
import warnings
from pathlib import Path
from wsgiref.simple_server import make_server
from wsgiref.util import shift_path_info

# This import selects Nova's concurrency backend, so it precedes the other imports of Nova.
from nova.tests.functional import integrated_helpers

# isort: split
from nova import context
from nova.api.auth import NovaKeystoneContext
from nova.compute import provider_config
from placement import deploy

HOST_NAMES = ("source", "small", "large")
ADMIN_IDENTITY = {
    "HTTP_X_AUTH_USER": "admin",
    "HTTP_X_AUTH_PROJECT_ID": "6f70656e737461636b20342065766572",
    "HTTP_X_ROLES": "admin,member,reader,service",
}


class ControlPlane(integrated_helpers.ProviderUsageBaseTestCase):
    compute_driver = "fake.FakeLiveMigrateDriver"

    def useFixture(self, fixture):  # noqa: N802
        match type(fixture).__name__:
            case "PlacementFixture":
                self.placement_fixture = fixture
            case "OSAPIFixture":
                # The fixture expects the layout of a checkout.
                self.flags(api_paste_config=f"{sys.prefix}/etc/nova/api-paste.ini", group="wsgi")
        return super().useFixture(fixture)

    def route_request(self, environ, start_response):
        match shift_path_info(environ):
            case "compute":
                return self.api_fixture.app()(environ | ADMIN_IDENTITY, start_response)
            case "placement":
                return self.placement_application(environ, start_response)
            case "update-resources":
                self.update_resources()
            case "load-provider-config":
                # nova-compute does this when it starts.
                for service in self.computes.values():
                    configs = provider_config.get_provider_configs(environ["PATH_INFO"])
                    service.manager.rt.provider_configs = configs
                self.update_resources()
        start_response("204 No Content", [])
        return []

    def update_resources(self):
        """Run the resource tracker as it runs once its cache of Placement has expired."""
        for service in self.computes.values():
            service.manager.reset()
            service.manager.update_available_resource(context.get_admin_context())

    def serve_requests(self, directory):
        self.setUp()
        # The fixtures capture the log, and turn the warnings of Nova's libraries into errors.
        log_handler = logging.StreamHandler(sys.__stderr__)
        log_handler.setLevel(logging.WARNING)
        logging.getLogger().addHandler(log_handler)
        warnings.simplefilter("ignore")
        # Unlike Nova's own method, the fixture's replacement omits the ID of the request.
        create_context = NovaKeystoneContext._create_context
        NovaKeystoneContext._create_context = staticmethod(
            lambda environ, **options: create_context(
                environ, request_id=environ["openstack.request_id"], **options
            )
        )
        self.flags(provider_config_location=str(directory), group="compute")
        self.flags(enable_isolated_aggregate_filtering=True, group="scheduler")
        for host_name in HOST_NAMES:
            self._start_compute(host_name)
        self.placement_application = deploy.loadapp(self.placement_fixture.conf_fixture.conf)
        server = make_server("127.0.0.1", 0, self.route_request)
        (directory / "port").write_text(str(server.server_port))
        server.serve_forever()


if __name__ == "__main__":
    try:
        ControlPlane().serve_requests(Path(sys.argv[1]))
    except Exception:
        # The fixtures have redirected sys.stderr, and Nova's threads would prevent the exit.
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
