"""Configure openstacksdk for a test's own server."""

import json
import os

CLOUD_NAME = "test"


def configure_cloud(monkeypatch, directory, base_url):
    """Make CLOUD_NAME the only cloud, with its services at `base_url`/compute and /placement."""
    for variable_name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(variable_name)
    cloud = {
        "auth_type": "admin_token",
        "auth": {"token": "admin", "endpoint": base_url},
        "compute_endpoint_override": f"{base_url}/compute/v2.1",
        "placement_endpoint_override": f"{base_url}/placement",
    }
    config_path = directory / "clouds.yaml"
    config_path.write_text(json.dumps({"clouds": {CLOUD_NAME: cloud}}))
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(config_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
