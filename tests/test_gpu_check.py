"""scripts/gpu-check on emulated GPUs, its archive in a minimal chroot, and compare_runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
from harness import BUILD, LONGSHIP, ROOT, Job, run_longship

SCRIPT = ROOT / "scripts/gpu-check"
CORE_UTILITIES = "bash date dirname env head mkdir realpath seq sort tail tee timeout uname"

# Private namespaces restrict it to loopback, and remove its mounts on exit.
CHROOT_SCRIPT = """
ip link set lo up && mount --rbind /dev "$0/dev" && mount -t tmpfs none "$0/dev/shm" &&
mount --rbind /proc "$0/proc" && mount --rbind /sys "$0/sys" || exit 99
while [ "$1" != -- ]; do mount --bind -o ro "$1" "$0/$2" && shift 2 || exit 99; done; shift
exec env -i PATH=/usr/bin HOME=/tmp "$(command -v chroot)" "$0" "$@"
"""
UNSHARE = ["unshare", "--map-root-user", "--mount", "--net"]


def run_command(*command, status=0, **variables):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env={**os.environ, "LONGSHIP_BUILD": str(BUILD), **variables},
        timeout=1500,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def list_libraries(*programs):
    return set(re.findall(r"\s(/\S+) \(0x", run_command("ldd", *programs)))


def assert_passed_emulated(report):
    assert re.search(r"\n\d\d passed, 0 failed and [0-2] skipped, in \d+ s\. EMULATED", report), (
        report
    )
    assert "Emulated H100" in report and "over NCCL" in report and "over MPI" in report
    assert "attention: Hopper kernels" in report and "experts: Hopper kernels" in report
    assert re.search(r"\npacked +backward +ran +ran ", report), report
    assert "TFLOP/s" not in report and "tokens/s" not in report


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documents")
    for number in range(200):
        (directory / f"{number}.txt").write_text(f"The function returns {number}.\n" * 5)
    return directory


@pytest.fixture(scope="module")
def minimal_chroot(tmp_path_factory, documents):
    """Unpacks the archive in a chroot, and returns a function that runs a command there."""
    if not shutil.which("ip") or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("it needs ip, and the right to make namespaces")
    directory = tmp_path_factory.mktemp("bare")
    run_command(SCRIPT, "--pack", "--documents", documents, "--out", directory / "packed")
    archive, root = directory / "packed/gpu-check.tar.gz", directory / "root"
    assert archive.stat().st_size < 55e6  # the Python manual takes 3 MB more than these documents
    for name in ("dev", "proc", "sys", "tmp", "usr/bin"):
        (root / name).mkdir(parents=True)
    utilities = [shutil.which(name) for name in CORE_UTILITIES.split()]
    for utility in utilities:
        shutil.copy(utility, root / "usr/bin")
    for library in list_libraries(*utilities):
        run_command("cp", "-L", "--parents", library, root)
    run_command("tar", "-C", root, "-xzf", archive)

    def run_inside(*command, bind_mounts=None, status=0):
        mounts = []
        for outside, inside in (bind_mounts or {}).items():
            (root / inside).parent.mkdir(parents=True, exist_ok=True)
            (root / inside).touch()
            mounts += [outside, inside]
        return run_command(
            *UNSHARE, "sh", "-c", CHROOT_SCRIPT, root, *mounts, "--", *command, status=status
        )

    return run_inside


@pytest.mark.slow
@pytest.mark.emulated
def test_gpu_check_passes_on_emulated_gpus(tmp_path, documents):
    out = tmp_path / "out"
    run_command(SCRIPT, "--emulated", "--documents", documents, "--out", out, PYTHON=sys.executable)
    assert_passed_emulated((out / "report.txt").read_text())


@pytest.mark.emulated
def test_gpu_check_fails_after_a_fallback_to_the_portable_kernels(tmp_path, documents):
    report = run_command(
        *(SCRIPT, "--emulated", "--parts", "speed", "--documents", documents),
        *("--out", tmp_path / "out"),
        status=1,
        EMULATOR_HOPPER_FLAW="wrong_wgmma",
    )
    assert "FAILED  one step" in report and "FAILED  longship's kernels" in report, report
    assert "failed their start-up check" in report


def run_functions(directory, commands, status=0):
    """Runs bash `commands` with gpu-check's functions, which write their files in `directory`."""
    script = f"""set -u; for file in "{ROOT}"/tests/gpu_check/*.sh; do source "$file"; done
        output_directory={directory} check_directory={directory}; exec 3>&1; {commands}"""
    return run_command("bash", "-c", script, status=status)


def test_a_check_that_succeeds_fails_if_it_logged_the_fallback_warning(tmp_path):
    report = run_functions(tmp_path, "run_check example echo they failed their start-up check")
    assert report.startswith("FAILED  example")


@pytest.mark.parametrize(
    ("capability", "overrides", "status"),
    [
        ("9.0", "train.precision=bf16", 0),
        ("9.0", "train.precision=bf16 model.moe.experts=4", 1),
        ("9.0", "train.precision=bf16 model.moe.experts=4 run.hopper_kernels=false", 0),
        ("8.0", "train.precision=bf16 model.moe.experts=4", 0),
    ],
)
def test_hopper_gpu_must_report_hopper_kernels(tmp_path, capability, overrides, status):
    (tmp_path / "log").write_text(f"compute capability {capability}\nattention: Hopper kernels\n")
    output = run_functions(tmp_path, f"require_hopper_kernels {overrides}", status)
    assert ('"experts: Hopper kernels" is missing' in output) == bool(status)


@pytest.mark.parametrize(
    ("gpu_losses", "cpu_losses", "status"),
    [
        ([6, 4, 3, 2.51], [6, 4, 3, 2.5], 0),
        ([6, 4, 3, 2.6], [6, 4, 3, 2.5], 1),
        ([6, 4, 3, 2.4], [6, 4, 3, 2.5], 1),
        ([6, 6, 6, 5.9], [6, 6, 6, 5.9], 1),
        ([6, 4, 3, "null"], [6, 4, 3, 3], 1),
    ],
)
def test_final_losses_must_agree_and_have_fallen(tmp_path, gpu_losses, cpu_losses, status):
    for name, losses in (("run", gpu_losses), ("reference", cpu_losses)):
        (tmp_path / name).mkdir()
        lines = (f'{{"loss": {loss}}}\n' for loss in losses)
        (tmp_path / name / "metrics.jsonl").write_text("".join(lines))
    assert "GPU" in run_functions(tmp_path, "compare_losses 20 2000", status)


def test_the_speed_table_divides_by_pytorchs_best_rate(tmp_path):
    measurements = {
        "longship": ["a b,forward,longship,600", "a b,forward,portable,900", "c,dx,longship,7"],
        "pytorch": ["a b,forward,cuDNN,400", "a b,forward,flash,300", "a b,dx,flash,50"],
    }
    for name, lines in measurements.items():
        (tmp_path / f"{name}.tsv").write_text("\n".join(lines).replace(",", "\t") + "\n")
    table = run_functions(tmp_path, f"print_speed_table {tmp_path}")
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "case pass longship portable cuDNN flash ratio",
        "a b forward 600 900 400 300 1.50",
        "a b dx - - - 50 -",
        "c dx 7 - - - -",
    ]


@pytest.mark.slow
@pytest.mark.emulated
def test_the_archive_passes_in_a_minimal_chroot(minimal_chroot):
    assert_passed_emulated(minimal_chroot("/gpu-check/scripts/gpu-check", "--emulated"))


@pytest.mark.slow
@pytest.mark.emulated
def test_the_archive_finds_pytorchs_libraries_and_reports_every_failure(minimal_chroot):
    """The real programs start, and find no driver."""
    directory = Path("usr/local/lib/python3.12/site-packages/nvidia/cuda/lib")
    required_libraries = [path for path in list_libraries(LONGSHIP) if "nccl" in path]
    loaded = run_longship("--version", env={"LD_DEBUG": "libs"}).stderr
    required_libraries += re.findall(r"calling init: (\S+libcublasLt\S+)", loaded)
    bind_mounts = {path: directory / Path(path).name for path in required_libraries}
    report = minimal_chroot("/gpu-check/scripts/gpu-check", bind_mounts=bind_mounts, status=1)
    assert re.search(r"ok +versions\n(.*\n)*? +cuda: CUDA .*cuBLASLt \d", report), report
    for name in ("one step", "the cases", "bit for bit on 2 ranks", "it learns", "a whole step"):
        assert f"FAILED  {name}: exit 2" in report, report
    assert "no CUDA driver was found" in report


@pytest.mark.parametrize(
    ("libraries", "expects_search"),
    [
        ("cuBLASLt 13.1.0, cuDNN 9.19.0", False),
        ("cuBLASLt 13.1.0, cuDNN not built in", False),
        ("cuBLASLt 13.1.0, cuDNN did not load", True),
        ("no cuBLASLt, cuDNN 9.19.0", True),
    ],
)
def test_gpu_check_searches_for_library_missing_from_loader_path(
    tmp_path, libraries, expects_search
):
    """Every program is a script that prints `libraries` and its LD_LIBRARY_PATH."""
    for name in ("longship", "time_kernels"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{libraries}, in $LD_LIBRARY_PATH"\n')
        (tmp_path / name).chmod(0o755)
    report = run_command(
        *(SCRIPT, "--parts", "machine", "--documents", tmp_path, "--out", tmp_path / "out"),
        LONGSHIP_BUILD=str(tmp_path),
        PYTHON="false",
        CUDA_HOME=str(tmp_path / "toolkit"),
    )
    assert ("toolkit/lib" in report) == expects_search, report


def test_compare_runs_finds_a_changed_tensor_a_lost_step_and_nan(tmp_path):
    same, reference = (Job(tmp_path / name) for name in ("same", "reference"))
    same.train()
    reference.train()

    def compare(bound, status):
        arguments = [same.run, reference.run, "checkpoints/step-00000002", bound]
        return run_longship(*arguments, program=BUILD / "compare_runs", status=status).stdout

    assert "largest error 0 " in compare(0, 0)
    name = "optimizer/v/model.norm.weight"

    def scale(factor):
        with h5py.File(same.list_checkpoints()[-1] / "rank-00000.h5", "r+") as file:
            file[name][...] *= factor

    scale(1.001)
    assert name in compare(1e-5, 1)
    compare(1e-2, 0)
    metrics = same.run / "metrics.jsonl"
    metrics.write_text(metrics.read_text().splitlines(keepends=True)[0])
    assert "the number of steps" in compare(1e-2, 1)
    scale(float("nan"))
    assert "nan" in compare("inf", 1)
