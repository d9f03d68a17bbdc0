"""Each method in docs/installing.md, from the last commit. Needs the network or a package cache."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, run_shell
from preparing import read_documents

pytestmark = pytest.mark.slow

URL = f"file://{ROOT}"
SHORT_RUN_OVERRIDES = "train.steps=4 optimizer.warmup=1 optimizer.decay_steps=2 data.valid_rows=2"
QUICK_START = f"""
    mpirun --oversubscribe --bind-to none -np 2 longship train quickstart \\
        data.train="$MANUAL" {SHORT_RUN_OVERRIDES}
    longship sample runs/quickstart --prompt "The function returns " --tokens 20
"""


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def assert_trained_and_sampled(output):
    for expected_text in ("2 ranks: tp 1 x cp 2", "step 4/4", "The function returns "):
        assert expected_text in output, output


def build_and_install(directory, launcher=(), **variables):
    """Installs into `directory`/prefix, and checks that the build prints no warning."""
    script = f"""
        git clone --quiet '{URL}' longship
        cmake -S longship -B longship/build -DLONGSHIP_CUDA=OFF -DLONGSHIP_WERROR=ON
        cmake --build longship/build --parallel {os.cpu_count()}
        cmake --install longship/build --prefix prefix
    """
    output = run_shell(script, directory, launcher, **variables)
    assert not re.search("warning", output, re.IGNORECASE), output
    assert bytes(directory / "longship") not in (directory / "prefix/bin/longship").read_bytes()


def run_quick_start(directory, manual, launcher=()):
    """Removes the sources and runs the quick start. Returns the output, including `--version`."""
    shutil.rmtree(directory / "longship")
    script = f'PATH="$PWD/prefix/bin:$PATH" {QUICK_START} longship --version'
    output = run_shell(script, directory, launcher, MANUAL=manual)
    assert_trained_and_sampled(output)
    return output


@pytest.fixture(scope="module")
def gcc_build(tmp_path_factory):
    """A directory with a GCC-built installation and, given dpkg-shlibdeps, its Debian package."""
    directory = tmp_path_factory.mktemp("gcc")
    build_and_install(directory, CC="gcc")
    if shutil.which("dpkg-shlibdeps"):
        run_shell("cpack --config longship/build/CPackConfig.cmake", directory)
    return directory


def test_gcc_installation_from_git_url_runs_quick_start(gcc_build, python_manual):
    run_quick_start(gcc_build, python_manual)


@require_programs("clang-22")
def test_clang_installation_runs_quick_start(tmp_path, python_manual):
    build_and_install(tmp_path, CC="clang-22")
    run_quick_start(tmp_path, python_manual)


@require_programs("micromamba")
def test_conda_installation_runs_quick_start(tmp_path, tmp_path_factory, python_manual):
    conda_prefix = tmp_path_factory.mktemp("conda") / "longship"
    run_shell(f"micromamba create --yes --prefix '{conda_prefix}' --file environment.yml", ROOT)
    launcher = ["micromamba", "run", "--prefix", conda_prefix]
    build_and_install(tmp_path, launcher)
    versions = run_quick_start(tmp_path, python_manual, launcher)
    for library, min_version in (("Open MPI", [5, 0]), ("HDF5", [1, 14]), ("oneDNN", [3, 0])):
        match = re.search(rf"{library} v?(\d+)\.(\d+)", versions)
        assert [*map(int, match.groups())] >= min_version, versions


@require_programs("dpkg-shlibdeps")
def test_debian_package_runs_quick_start_on_fresh_system(gcc_build, fresh_debian):
    script = f"""
        cd && rm -rf longship
        sudo apt-get -qq update
        sudo DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \\
            ./longship_*.deb python3-doc >/dev/null
        MANUAL=/usr/share/doc/python3/html/_sources {QUICK_START}
        sudo dpkg --purge longship && test ! -e /usr/share/longship
    """
    (package,) = gcc_build.glob("*.deb")
    assert_trained_and_sampled(run_shell(script, gcc_build, [*fresh_debian, "--copy", package]))


@require_programs("dpkg-shlibdeps")
def test_debian_package_has_no_runpath(gcc_build: Path, tmp_path: Path) -> None:
    run_shell(f"dpkg-deb --extract *.deb '{tmp_path}'", gcc_build)
    dynamic_section = run_shell("readelf --dynamic usr/bin/longship", tmp_path)
    assert "(NEEDED)" in dynamic_section
    assert not re.search(r"\((RUNPATH|RPATH)\)", dynamic_section), dynamic_section


@require_programs("dpkg-shlibdeps", "lintian")
def test_lintian_finds_no_error_or_warning(gcc_build):
    run_shell("lintian --fail-on error,warning *.deb", gcc_build)


@require_programs("micromamba")
def test_quick_start_script_succeeds_on_fresh_system(
    fresh_debian: list[str], tmp_path: Path
) -> None:
    output = run_shell(
        f"scripts/quickstart {SHORT_RUN_OVERRIDES}", tmp_path, [*fresh_debian, "--toolchain"]
    )
    assert_trained_and_sampled(output)
    assert not re.search(r":\d+: warning:|CMake Warning", output), output


@pytest.mark.parametrize(
    "source", ["wheels/*.whl", f"'git+{URL}#subdirectory=prepare'"], ids=["wheel", "git"]
)
def test_pip_installs_prepare(source, tmp_path):
    script = f"""
        '{sys.executable}' -m venv venv
        venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels '{ROOT}/prepare'
        venv/bin/pip install --quiet --no-compile {source}
        printf ship > text
        venv/bin/longship-prepare text --tokenizer bytes --out out.h5
    """
    run_shell(script, tmp_path)
    assert read_documents(tmp_path / "out.h5") == [[256, *b"ship", 257]]
