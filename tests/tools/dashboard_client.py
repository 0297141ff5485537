"""A Flask test client for the dashboard, which polls the hosts only on request."""

from fake_libvirt import URI
from lxml import html

from epti.web.dashboard import pages
from epti.web.dashboard.fleet import Fleet


class DashboardClient:
    def __init__(self, uris=(URI,), report_directories=(), timeout_seconds=60):
        self.fleet = Fleet(uris, 0.05, timeout_seconds)
        self.client = pages.create_application(self.fleet, report_directories).test_client()

    def poll_hosts(self):
        for host_key in self.fleet.pollers:
            self.fleet.refresh_host(host_key)
        return self

    def get_texts(self, url_path, xpath):
        elements = html.fromstring(self.client.get(url_path).text).xpath(xpath)
        return [" ".join(element.text_content().split()) for element in elements]

    def get_text(self, url_path, element_id="main"):
        return self.get_texts(url_path, f"//*[@id='{element_id}']")[0]

    def get_vm_names(self, query=""):
        return self.get_texts(f"/vms?{query}", "//tbody//th/a")

    def get_tile_counts(self):
        return list(map(int, self.get_texts("/", "//nav[@class='tiles']//b")))


def get_vm_path(domain):
    return f"/vms/{domain.UUIDString()}"
