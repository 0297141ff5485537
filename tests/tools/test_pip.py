"""Test the Python package, installed by pip and run outside the checkout."""

import shutil
import sys

import pytest
from eptilab.paths import LAB_DIR, PROJECT_DIR
from eptilab.process import run_command


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Return a copy of the sources, because pip writes build files into the source tree."""
    checkout_path = tmp_path_factory.mktemp("checkout")
    ignore_generated = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(PROJECT_DIR / "src", checkout_path / "src", ignore=ignore_generated)
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT_DIR / file_name, checkout_path)
    return checkout_path


def build_wheel(checkout, output_directory):
    run_command(
        [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--wheel-dir",
            output_directory,
            checkout,
        ]
    )
    (wheel_path,) = output_directory.glob("epti-*.whl")
    return wheel_path


def create_git_url(checkout, _output_directory):
    git_command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "pyproject.toml", "README.md", "src"], ["commit", "-mall"]):
        run_command([*git_command, *arguments], checkout)
    return f"git+file://{checkout}"


def list_relative_paths(package_directory):
    file_paths = (
        file_path
        for file_path in package_directory.rglob("*")
        if file_path.is_file() and file_path.suffix != ".pyc"
    )
    return {file_path.relative_to(package_directory) for file_path in file_paths}


@pytest.mark.parametrize(
    "create_source", [build_wheel, pytest.param(create_git_url, marks=pytest.mark.full)]
)
def test_pip_installs_all_files_and_the_command_runs(
    checkout, tmp_path, monkeypatch, create_source
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv_directory = tmp_path / "venv"
    run_command([sys.executable, "-m", "venv", "--without-pip", venv_directory])
    # pip's cache has a compiled libvirt-python wheel for the version in lab/requirements.txt.
    pip_install_command = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv_directory / "bin/python",
        "install",
        "--no-compile",
    ]
    run_command(
        [
            *pip_install_command,
            "--constraint",
            LAB_DIR / "requirements.txt",
            create_source(checkout, tmp_path),
        ]
    )

    (package_directory,) = venv_directory.glob("lib/python*/site-packages/epti")
    assert list_relative_paths(package_directory) == list_relative_paths(checkout / "src/epti")
    # Import every module, to verify the dependencies that only one command imports.
    module_paths = (
        module_path.with_suffix("")
        for module_path in list_relative_paths(package_directory)
        if module_path.suffix == ".py"
    )
    module_names = [
        ".".join(("epti", *module_path.parts))
        for module_path in module_paths
        if module_path.name != "__main__"
    ]
    run_command(
        [venv_directory / "bin/python", "-c", f"import {', '.join(module_names)}"], tmp_path
    )

    epti_path = venv_directory / "bin/epti"
    assert "urn:epti:policy:1" in run_command([epti_path, "policy", "schema"], tmp_path)
    status_output = run_command(
        ["sh", "-c", f"{epti_path} status --json -c test:///default || [ $? = 3 ]"], tmp_path
    )
    assert '"name": "test"' in status_output
