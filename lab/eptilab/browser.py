"""Run Debian's headless Chromium with Playwright."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import (
    Browser,
    ConsoleMessage,
    Dialog,
    Page,
    Request,
    expect,
    sync_playwright,
)

from .builders import extras

PACKAGES = ("chromium-headless-shell", "fonts-dejavu-core", "fonts-inter-variable")
TIMEOUT_MS = 180_000


def _format_launcher_script() -> str:
    """Return a shell script that runs Chromium in a sandbox with its Debian packages."""
    package_root = extras.extract_packages(*PACKAGES)
    command = ["bwrap", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    for directory_name in ("usr", "etc"):
        command += ["--ro-bind", str(package_root / directory_name), f"/{directory_name}"]
    for directory_name in ("lib", "lib64"):
        command += ["--symlink", f"usr/{directory_name}", f"/{directory_name}"]
    for shared_path in {"/tmp", tempfile.gettempdir()}:
        command += ["--bind", shared_path, shared_path]
    return f'#!/bin/sh\nexec {shlex.join(command)} /usr/lib/chromium/chromium-headless-shell "$@"\n'


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    expect.set_options(timeout=TIMEOUT_MS)
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        launcher_path = Path(temporary_directory, "chromium")
        launcher_path.write_text(_format_launcher_script())
        launcher_path.chmod(0o755)
        chromium_arguments = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        with playwright.chromium.launch(
            executable_path=launcher_path, args=chromium_arguments
        ) as browser:
            yield browser


@contextmanager
def open_strict_page(browser: Browser, base_url: str) -> Iterator[Page]:
    """Open a page whose relative URLs resolve against `base_url`.

    On exit, assert that the page caused no script error, dialog, Content Security Policy violation
    or request to another site.
    """
    violations: list[object] = []

    def record_dialog(dialog: Dialog) -> None:
        violations.append(dialog.message)
        dialog.dismiss()

    def record_policy_violation(message: ConsoleMessage) -> None:
        if "Policy" in message.text:
            violations.append(message.text)

    def record_external_request(request: Request) -> None:
        if not request.url.startswith((base_url, "file:")):
            violations.append(request)

    with browser.new_context(base_url=base_url, viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: violations.append(error.message))
        page.on("dialog", record_dialog)
        page.on("console", record_policy_violation)
        page.on("request", record_external_request)
        yield page
    assert not violations, violations
