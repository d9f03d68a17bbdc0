"""How CMake and scripts/setup detect the C compiler, nvcc's host compiler and NCCL."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, ROOT

CONDA_COMMAND = "--channel conda-forge gcc=16 gxx=16"
UNSUPPORTED_HOST = "unsupported GNU version! gcc versions later than 13 are not supported!"
CUDA_VARIABLES = ("CUDACXX", "CUDAHOSTCXX", "NVCC_CCBIN", "NCCL_HOME")


def read_cache_entry(build_directory: Path, name: str) -> str:
    """Returns "" if the CMake cache has no entry `name`."""
    cache = (build_directory / "CMakeCache.txt").read_text()
    entry = re.search(rf"^{name}:\w+=(.*)", cache, re.MULTILINE)
    return entry[1] if entry else ""


def write_script(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def run_command(*command: str | Path, status: int = 0, **variables: str | Path) -> str:
    """Returns stdout and stderr, with each run of whitespace replaced by one space."""
    inherited = {name: value for name, value in os.environ.items() if name not in CUDA_VARIABLES}
    result = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**inherited, **{name: str(value) for name, value in variables.items()}},
        check=False,
    )
    assert result.returncode == status, result.stdout
    return " ".join(result.stdout.split())


def configure_build(
    directory: Path, *options: str, status: int = 0, **variables: str | Path
) -> str:
    command = ["cmake", "-S", str(ROOT), "-B", str(directory / "build"), *options]
    return run_command(*command, status=status, **variables)


@pytest.fixture
def mock_bin(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A directory at the front of PATH."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory


@pytest.fixture
def mock_nvcc(mock_bin: Path) -> Path:
    """An nvcc that accepts only an installed host compiler named g++-12 or g++-13."""
    accept = "for argument; do case $argument in */g++-1[23]) exit 0 ;; esac; done"
    return write_script(mock_bin / "nvcc", f"{accept}\necho '{UNSUPPORTED_HOST}' >&2\nexit 1")


@pytest.fixture
def gcc_15(mock_bin: Path) -> Path:
    """GCC, reporting major version 15."""
    return write_script(mock_bin / "old-gcc", 'exec gcc -w -U__GNUC__ -D__GNUC__=15 "$@"')


def test_cmake_rejects_old_gcc(tmp_path: Path, gcc_15: Path) -> None:
    output = configure_build(tmp_path, status=1, CC=gcc_15)
    assert f"requires GCC 16 or Clang 22, but {gcc_15} is GNU 15." in output
    assert CONDA_COMMAND in output


def test_setup_rejects_old_gcc(gcc_15: Path) -> None:
    output = run_command(ROOT / "scripts/setup", status=1, CC=gcc_15)
    assert "older than GCC 16" in output and "older than 4.4" not in output
    assert CONDA_COMMAND in output


def test_setup_rejects_old_cmake(mock_bin: Path) -> None:
    write_script(mock_bin / "cmake", "echo cmake version 3.25.1")
    output = run_command(ROOT / "scripts/setup", status=1)
    assert "cmake (3.25.1) is missing or older than 4.4" in output
    assert CONDA_COMMAND in output


def test_host_compiler_search_selects_newest_accepted(mock_bin: Path, mock_nvcc: Path) -> None:
    for version in (12, 13, 14):
        write_script(mock_bin / f"g++-{version}", "")
    search = (ROOT / "cmake/find-nvcc-host-compiler.sh", mock_nvcc)
    assert run_command(*search) == str(mock_bin / "g++-13")
    for variable in ("CUDAHOSTCXX", "NVCC_CCBIN"):
        assert run_command(*search, status=0, **{variable: "g++-12"}) == str(mock_bin / "g++-12")
        assert run_command(*search, status=1, **{variable: "g++-14"}) == UNSUPPORTED_HOST


def test_setup_installs_newest_supported_host_compiler(mock_bin: Path, tmp_path: Path) -> None:
    apt_log = tmp_path / "apt.log"
    write_script(mock_bin / "nvcc", f"echo '{UNSUPPORTED_HOST}' >&2\nexit 1")
    write_script(mock_bin / "sudo", 'exec "$@"')
    write_script(mock_bin / "apt-get", f"echo \"$@\" >> '{apt_log}'")
    write_script(mock_bin / "apt-cache", "case $2 in g++-1[124]) echo 'Candidate: 1' ;; esac")
    write_script(mock_bin / "dpkg-query", "case $4 in g++*) ;; *) echo ' installed' ;; esac")
    run_command(ROOT / "scripts/setup")
    assert re.findall(r"--no-install-recommends (.*)", apt_log.read_text()) == ["g++-12"]


def test_cmake_warns_of_unusable_host_compiler(tmp_path: Path, mock_nvcc: Path) -> None:
    output = configure_build(tmp_path, "-DCMAKE_CUDA_HOST_COMPILER=g++-16", CUDACXX=mock_nvcc)
    assert re.search(r"CMake Warning .* has no usable host compiler: building the CPU", output)
    assert UNSUPPORTED_HOST in output


@pytest.fixture
def nvcc() -> str:
    """The nvcc that compiled the build under test."""
    return read_cache_entry(BUILD, "CMAKE_CUDA_COMPILER")


@pytest.fixture
def host_compiler() -> str:
    return read_cache_entry(BUILD, "CMAKE_CUDA_HOST_COMPILER")


@pytest.mark.emulated
@pytest.mark.slow
def test_cmake_warns_of_missing_nccl(tmp_path: Path, nvcc: str, host_compiler: str) -> None:
    output = configure_build(
        tmp_path, "-DNCCL_LIBRARY=OFF", CUDACXX=nvcc, CUDAHOSTCXX=host_compiler
    )
    assert re.search(r"CMake Warning .* Building the CUDA backend without NCCL", output)


@pytest.mark.emulated
@pytest.mark.slow
def test_cmake_uses_toolkit_libraries_despite_cudart_in_system_prefix(
    tmp_path: Path, nvcc: str, host_compiler: str
) -> None:
    toolkit_libraries = Path(read_cache_entry(BUILD, "CUDA_cublasLt_LIBRARY")).resolve().parent
    if not (toolkit_libraries / "libnccl.so").exists():
        pytest.skip("needs NCCL in the CUDA toolkit's directory")
    prefix = tmp_path / "prefix"
    (prefix / "lib").mkdir(parents=True)
    for name in ("libcudart.so", "libcudart_static.a"):
        (prefix / "lib" / name).symlink_to(toolkit_libraries / name)
    output = configure_build(
        tmp_path, f"-DCMAKE_INSTALL_PREFIX={prefix}", CUDACXX=nvcc, CUDAHOSTCXX=host_compiler
    )
    assert "Building the CUDA backend, with NCCL" in output
    for name in ("NCCL_LIBRARY", "CUDA_cublasLt_LIBRARY", "CUDA_cudart_static_LIBRARY"):
        library = Path(read_cache_entry(tmp_path / "build", name))
        assert library.parent.resolve() == toolkit_libraries, name


@pytest.mark.emulated
@pytest.mark.slow
def test_default_build_fails_on_a_slow_hopper_kernel(
    tmp_path: Path, nvcc: str, host_compiler: str
) -> None:
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build*", "runs", ".*", "tests"))
    run_command(
        "cmake",
        "-S",
        source,
        "-B",
        tmp_path / "build",
        "-GUnix Makefiles",
        CUDACXX=nvcc,
        CUDAHOSTCXX=host_compiler,
    )

    def build_changed(name: str, original: str, replacement: str) -> str:
        path = source / "kernels/cuda/sm90" / name
        text = path.read_text()
        assert original in text
        path.write_text(text.replace(original, replacement))
        target = "kernels/cuda/sm90/attention_forward.o"
        output = run_command("make", "-C", tmp_path / "build", target, status=2)
        path.write_text(text)
        assert "-DLONGSHIP_CHECK_PTXAS=OFF" in output
        return output

    output = build_changed("ptx.cuh", "wgmma.wait_group.sync.aligned 0; exit;", "exit;")
    assert "instructions are serialized" in output
    output = build_changed("attention_forward.cu", "specialize_warps<232>", "specialize_warps<200>")
    # That also serialises wgmma, so the spill's message is tried by itself.
    message = re.search(r"ptxas warning : Registers are spilled .*? spill loads", output)[0]
    run_command("sh", ROOT / "cmake/check-ptxas-output.sh", "echo", message, status=1)
    run_command("sh", ROOT / "cmake/check-ptxas-output.sh", "echo", "ptxas info : 0 bytes gmem")
