"""QMP sessions with a QEMU in a host, over the host's agent."""

from epti.core.qmp import QmpClient

from .agent import Agent
from .errors import LabError


class Qmp(QmpClient):
    """A session on the Unix socket `socket_path` of `host`, through a socat process there."""

    def __init__(self, host: Agent, socket_path: str) -> None:
        self._socat = host.start(f"socat - UNIX-CONNECT:{socket_path},retry=600,interval=0.1")
        super().__init__(self._socat, LabError)
        self.negotiate_capabilities()

    def close(self) -> None:
        self._socat.kill()
