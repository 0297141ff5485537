"""Run commands through lab/guest/agent.c, in the emulated host or in a guest."""

import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from .errors import LabError, LabTimeoutError
from .process import get_last_lines

FRAME_HEADER = struct.Struct("<BBH")
CHANNEL_COUNT = 64
MAX_PAYLOAD_BYTES = 0xFFFF

# This value and every `timeout` parameter in this module are in seconds of wall-clock time.
DEFAULT_TIMEOUT_SECONDS = 300.0

type OutputCallback = Callable[[bytes], object]


class FrameType(IntEnum):
    RUN = 1
    RUN_TERMINAL = 2
    STDIN = 3
    KILL = 4
    READY = 5
    STDOUT = 6
    STDERR = 7
    EXIT = 8


@dataclass(frozen=True)
class Result:
    """The exit status and the output of a command."""

    status: int
    stdout: str
    stderr: str


class Process:
    """A running command.

    Its output is appended to `stdout` and `stderr`, unless `on_stdout` or `on_stderr` is replaced.
    """

    def __init__(self, agent: "Agent", channel: int, command: str) -> None:
        self.agent = agent
        self.channel = channel
        self.command = command
        self.status: int | None = None
        self.stdout = bytearray()
        self.stderr = bytearray()
        self.on_stdout: OutputCallback = self.stdout.extend
        self.on_stderr: OutputCallback = self.stderr.extend
        self.on_end: Callable[[str], None] = lambda _reason: None

    def write(self, data: bytes) -> None:
        for offset in range(0, len(data), MAX_PAYLOAD_BYTES):
            self._send_frame(FrameType.STDIN, data[offset : offset + MAX_PAYLOAD_BYTES])

    def write_line(self, text: str) -> None:
        self.write(f"{text}\n".encode())

    def close_stdin(self) -> None:
        self._send_frame(FrameType.STDIN)

    def kill(self) -> None:
        self._send_frame(FrameType.KILL)

    def read_line(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> str:
        """Wait for the next line of the collected standard output, remove it and return it."""
        self.agent.wait_for(
            lambda: b"\n" in self.stdout or self.status is not None,
            f"output of `{self.command}`",
            timeout,
        )
        if b"\n" not in self.stdout:
            raise self.build_error()
        line_length = self.stdout.index(b"\n")
        line = self.stdout[:line_length]
        del self.stdout[: line_length + 1]
        return line.decode(errors="replace")

    def wait(self, timeout: float = DEFAULT_TIMEOUT_SECONDS, check: bool = True) -> Result:
        """Wait for the command to exit. If `check` is true, a nonzero status raises LabError."""
        self.agent.wait_for(lambda: self.status is not None, f"`{self.command}`", timeout)
        assert self.status is not None
        if check and self.status:
            raise self.build_error()
        return Result(
            self.status, self.stdout.decode(errors="replace"), self.stderr.decode(errors="replace")
        )

    def build_error(self) -> LabError:
        """Return an exception with the command, its exit status and its last lines of output."""
        output = get_last_lines((self.stdout + self.stderr).decode(errors="replace"))
        return LabError(
            f"{self.agent.name}: `{self.command}` exited with status {self.status}:\n{output}"
        )

    def _send_frame(self, frame_type: FrameType, data: bytes = b"") -> None:
        # After the command has exited, its channel may be assigned to another command.
        if self.status is None:
            self.agent.send_frame(frame_type, self.channel, data)


class Agent:
    """The client of an agent. The owner of the connection passes received bytes to `feed`."""

    def __init__(
        self, name: str, write: OutputCallback, get_diagnostics: Callable[[], str]
    ) -> None:
        """Create a client that calls `write` to send bytes to the agent.

        `get_diagnostics` returns the log excerpts for error messages.
        """
        self.name = name
        # The time.monotonic() value at which every wait times out.
        self.deadline = float("inf")
        self.disconnect_reason: str | None = None
        self._write = write
        self._get_diagnostics = get_diagnostics
        self._write_lock = threading.Lock()
        self._state_changed = threading.Condition()
        self._receive_buffer = bytearray()
        self._processes: dict[int, Process] = {}
        self._is_ready = False
        self._is_discarding_input = False

    def start(
        self,
        command: str,
        *,
        terminal: bool = False,
        stdout: OutputCallback | None = None,
        stderr: OutputCallback | None = None,
        on_end: Callable[[str], None] | None = None,
    ) -> Process:
        """Start `command` in a shell. The callbacks run on the thread that calls `feed`."""
        if len(command.encode()) > MAX_PAYLOAD_BYTES:
            raise LabError(
                f"the command has {len(command.encode())} bytes, and the limit is"
                f" {MAX_PAYLOAD_BYTES}; pass a script as a file"
            )
        with self._state_changed:
            channel = min(set(range(CHANNEL_COUNT)) - self._processes.keys(), default=None)
            if channel is None:
                raise LabError(f"{self.name}: more than {CHANNEL_COUNT} concurrent commands")
            process = self._processes[channel] = Process(self, channel, command)
            process.on_stdout = stdout or process.on_stdout
            process.on_stderr = stderr or process.on_stderr
            process.on_end = on_end or process.on_end
        frame_type = FrameType.RUN_TERMINAL if terminal else FrameType.RUN
        self.send_frame(frame_type, channel, command.encode())
        return process

    def run(
        self, command: str, timeout: float = DEFAULT_TIMEOUT_SECONDS, check: bool = True
    ) -> Result:
        """Run `command` in a shell. If `check` is true, a nonzero exit status raises LabError."""
        process = self.start(command)
        process.close_stdin()
        try:
            return process.wait(timeout, check)
        finally:
            process.kill()

    def expect_new_agent(self) -> None:
        """Prepare for a reboot: drop all commands, and discard input until a READY frame."""
        with self._state_changed:
            self._processes.clear()
            self._is_ready = False
            self._is_discarding_input = True

    def wait_until_ready(self, timeout: float) -> None:
        self.wait_for(lambda: self._is_ready, "the boot", timeout)

    def wait_for(self, condition: Callable[[], bool], description: str, timeout: float) -> None:
        """Wait until `condition` is true, evaluating it after each received frame.

        Raise LabError on a disconnect, and LabTimeoutError after `timeout` seconds or at the time
        in `self.deadline`.
        """
        timeout = min(timeout, self.deadline - time.monotonic(), threading.TIMEOUT_MAX)
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: condition() or self.disconnect_reason is not None, timeout
            )
            if condition():
                return
        diagnostics = self._get_diagnostics()
        if reason := self.disconnect_reason:
            raise LabError(f"{self.name}: {reason} during {description}\n{diagnostics}")
        raise LabTimeoutError(f"{self.name}: timed out waiting for {description}\n{diagnostics}")

    def send_frame(self, frame_type: FrameType, channel: int, data: bytes) -> None:
        try:
            with self._write_lock:
                if self.disconnect_reason is None:
                    self._write(FRAME_HEADER.pack(frame_type, channel, len(data)) + data)
        except OSError as error:
            self.disconnect(f"the connection failed ({error})")

    def feed(self, data: bytes) -> None:
        """Process `data`, the next bytes received from the agent."""
        with self._state_changed:
            self._receive_buffer += data
            if self._is_discarding_input:
                ready_frame_offset = self._receive_buffer.find(
                    FRAME_HEADER.pack(FrameType.READY, 0, 0)
                )
                if ready_frame_offset < 0:
                    return
                del self._receive_buffer[:ready_frame_offset]
                self._is_discarding_input = False
            while self.disconnect_reason is None and len(self._receive_buffer) >= FRAME_HEADER.size:
                frame_type, channel, payload_length = FRAME_HEADER.unpack_from(self._receive_buffer)
                frame_size = FRAME_HEADER.size + payload_length
                if len(self._receive_buffer) < frame_size:
                    break
                payload = bytes(self._receive_buffer[FRAME_HEADER.size : frame_size])
                self._dispatch_frame(frame_type, channel, payload)
                del self._receive_buffer[:frame_size]
                self._state_changed.notify_all()

    def disconnect(self, reason: str) -> None:
        """Make all current and future waits fail with `reason`."""
        with self._state_changed:
            if self.disconnect_reason is None:
                self.disconnect_reason = reason
                for process in self._processes.values():
                    process.on_end(reason)
                self._state_changed.notify_all()

    def _dispatch_frame(self, frame_type: int, channel: int, data: bytes) -> None:
        process = self._processes.get(channel)
        if frame_type == FrameType.READY and not self._is_ready:
            self._is_ready = True
        elif process and frame_type == FrameType.STDOUT:
            process.on_stdout(data)
        elif process and frame_type == FrameType.STDERR:
            process.on_stderr(data)
        elif process and frame_type == FrameType.EXIT:
            process.status = data[0]
            del self._processes[channel]
            process.on_end(f"exit status {process.status}")
        else:
            self.disconnect(f"unexpected frame of type {frame_type} on channel {channel}")
