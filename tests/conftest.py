"""Shared fixtures and hooks for the tests of the executable."""

import os
import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("harness")
pytest_plugins = ["chatting"]  # for its fixture

from harness import EMULATED, ROOT, Job  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulated") and not EMULATED.exists():
        pytest.skip("the emulator is built only where there is a CUDA toolkit")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def python_manual():
    subprocess.run([ROOT / "scripts/setup", "--manual"], check=True)
    return ROOT / "build/python-manual"


@pytest.fixture(scope="session")
def fresh_debian(tmp_path_factory):
    """Returns a command prefix that runs its arguments in a new, minimal Debian system."""
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    base = os.environ.get("LONGSHIP_DEBIAN_BASE") or tmp_path_factory.mktemp("base") / "base.tar"
    return [ROOT / "scripts/fresh-debian", "--base", base]
