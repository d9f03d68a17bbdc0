"""Console output of `train`, `eval` and `sample`, and the choice of thread count."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
from harness import (
    LONGSHIP,
    expect_input_error,
    make_command,
    make_environment,
    make_random_documents,
    make_validation_settings,
    run_longship,
    write_tokens,
)

PROGRESS_PATTERN = (
    r"step (\d+)/3  loss (\S+)  \d+ tokens/s(?:  \d+% of peak)?  [\d.]+ [KM]iB  \d+:\d\d:\d\d left"
)
REDRAW = "\r\033[K"


def run_on_terminal(command, stream="stdout", **popen_options):
    """Runs `command` with `stream` attached to a pseudoterminal, and returns that output."""
    master_fd, terminal_fd = pty.openpty()
    output = b""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env=make_environment(),
        **{stream: terminal_fd},
        **popen_options,
    ) as child:
        os.close(terminal_fd)
        with contextlib.suppress(OSError):  # read fails after the last writer closes
            while chunk := os.read(master_fd, 4096):
                output += chunk
    os.close(master_fd)
    assert child.returncode == 0
    return output.decode("latin-1").replace("\r\n", "\n")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_terminal", [False, True], ids=["pipe", "terminal"])
def test_summary_prints_once_and_progress_redraws_only_on_terminal(job, ranks, is_terminal):
    command = make_command(
        *job.make_arguments({"train.steps": 3, "parallel.cp": ranks}), ranks=ranks
    )
    if is_terminal:
        output = run_on_terminal(command)
    else:
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, env=make_environment()
        ).decode()

    summary = dict(re.findall(r"^([a-z]+) {2,}(.*)", output, re.MULTILINE))
    assert len(re.findall("^model ", output, re.MULTILINE)) == 1
    parameter_count = sum(tensor.size for tensor in job.read_tensors().values())
    assert summary["model"].startswith(f"{parameter_count / 1e6:.4g}M parameters in fp32: 2 layers")
    assert summary["data"] == "12 documents, 294 tokens; 3 steps of 2 x 32 tokens"
    assert summary["device"].startswith("CPU")
    assert f"tp 1 x cp {ranks} x pp 1 x dp 1" in summary["mesh"]
    assert "a rank at most" in summary["memory"]
    assert summary["run"] == f"{job.run}, from new weights"

    progress_lines = re.findall(f"({re.escape(REDRAW)}|\n){PROGRESS_PATTERN}", output)
    assert (progress_lines[0][1], progress_lines[-1][1]) == ("1", "3")
    for line_prefix, step, loss in progress_lines:
        assert line_prefix == (REDRAW if is_terminal else "\n")
        assert loss == f"{job.read_metrics()[int(step) - 1]['loss']:.4f}"
    assert output.endswith(f" left\nsaved {job.list_checkpoints()[-1]}\n")
    assert is_terminal or not set(REDRAW[:2]) & set(output)


def test_stop_at_is_not_reported_as_completion(job):
    output = job.train({"train.steps": 3, "run.stop_at": 2}).stdout
    assert "\nstep 2/3 " in output
    assert output.endswith(
        "stopped after step 2 by run.stop_at; raise it or leave it out to go on\n"
    )


def test_resume_hint_after_stop_at_drops_rewind(job):
    job.train({"train.steps": 3, "checkpoint.every": 1})
    output = job.train({"train.steps": 3, "run.stop_at": 2}, "--rewind", 1).stdout
    assert output.endswith("; raise it or leave it out, and drop --rewind, to go on\n")


def test_summary_reports_rope_epochs_and_carried_state(job):
    first = job.train({"data.valid_fraction": 0.25, "train.steps": 10}).stdout
    for line in ("RoPE theta 10000\n", "3 documents of data.train are held", "about 2.43 epochs"):
        assert f"\n         {line}" in first
    rope = {"model.rope": {"scaling": "yarn", "factor": 4}}
    warm_start = {
        "model.from": job.run,
        "run.dir": job.directory / "stage",
        "train.carry": ["optimizer"],
    }
    second = job.train({**warm_start, **rope}).stdout
    assert "RoPE theta 10000, yarn x 4 from 32 tokens\n" in second
    assert ", carrying [optimizer]\n" in second
    valid = make_validation_settings(job.directory / "tokens.h5")
    assert "yarn x 4" in run_longship(*job.make_arguments({**warm_start, **valid}, "eval")).stdout


def test_train_warns_of_idle_ranks_long_warmup_and_missing_validation_set(job):
    settings = {"train.rows": 1, "optimizer.warmup": 3, "run.valid_every": 1}
    stderr = job.train(settings, ranks=2).stderr
    assert stderr.count("never reaches optimizer.lr") == 1
    assert stderr.count("1 of a step's 2 rows are empty") == 1
    assert stderr.count("run.valid_every does nothing") == 1


def test_micro_batch_larger_than_step_does_not_warn(job):
    assert job.train({"train.rows": 2, "train.micro_rows": 4}).stderr == ""


def test_output_shows_utilisation_and_escapes_names(job):
    sets = {"a\x1b[2Jb": job.directory / "tokens.h5"}
    job.run = job.directory / "run\x1b[2J"
    output = job.train({"run.dir": job.run, **make_validation_settings(sets)}).stdout
    assert "\x1b" not in output and output.count("[2J") == 3
    assert f"  {100 * job.read_metrics()[-1]['utilisation']:.0f}% of peak  " in output


@pytest.mark.parametrize(("ranks", "binding"), [(1, "core"), (2, "core"), (1, "none"), (2, "none")])
def test_core_binding_warns_of_idle_cores_and_limits_threads(job, ranks, binding):
    core_count = len(os.sched_getaffinity(0))
    launcher = ["--bind-to", binding, "-np", ranks]
    probe = run_longship(
        *launcher, "nproc", program="mpirun", status=None, env={"OMP_NUM_THREADS": ""}
    )
    if probe.returncode != 0:
        pytest.skip(f"mpirun cannot place {ranks} ranks here")
    cores_per_rank = int(probe.stdout.split()[0])

    result = run_longship(
        *launcher, LONGSHIP, *job.make_arguments({"run.threads": "auto"}), program="mpirun"
    )
    assert result.stderr.count("--bind-to none") == (ranks * cores_per_rank < core_count)
    thread_count = int(re.search(r"(\d+) threads?\)", result.stdout)[1])
    assert 1 <= thread_count <= min(cores_per_rank, max(1, core_count // ranks))


@pytest.mark.parametrize("tokenizer", ["gpt2", None])
def test_sample_rejects_non_byte_tokenizer(job, tokenizer):
    job.train({"model.vocab": 300, "data.tokenizer": tokenizer})
    assert f"tokenizer is {tokenizer or 'not stated'}" in expect_input_error("sample", job.run)
    run_longship("export", job.run, job.directory / "export")
    assert "longship export" not in expect_input_error("sample", job.directory / "export")


def test_sample_rejects_multiple_ranks(job):
    assert "without mpirun" in expect_input_error("sample", job.run, ranks=2)


@pytest.fixture
def byte_level_run(job):
    tokens = job.directory / "bytes.h5"
    write_tokens(tokens, make_random_documents([90], 256), vocab_size=258, tokenizer="bytes")
    job.train({"data.train": tokens})
    return job.run


def test_sample_is_seeded_and_generates_past_seq_len(byte_level_run):
    def sample_text(seed):
        flags = ["--prompt", "a" * 40, "--tokens", 8, "--seed", seed]
        return subprocess.check_output(make_command("sample", byte_level_run, *flags))

    first = sample_text(1)
    assert first.startswith(b"a" * 40) and len(first) == 49
    assert sample_text(1) == first != sample_text(2)


def test_sample_from_export_equals_sample_from_run(byte_level_run, tmp_path):
    export_directory = tmp_path / "export"
    run_longship("export", byte_level_run, export_directory, "--dtype", "fp32")
    flags = ["--prompt", "a" * 40, "--tokens", 30, "--temperature", 0.03]
    texts = [
        subprocess.check_output(make_command("sample", path, *flags))
        for path in (byte_level_run, export_directory)
    ]
    assert texts[0] == texts[1]
    assert "defines only a shape" in expect_input_error("sample", export_directory / "config.json")


def test_sample_replaces_control_bytes_on_terminal(byte_level_run):
    command = make_command("sample", byte_level_run, "--tokens", 100, "--seed", 1)
    piped = subprocess.check_output(command).decode("latin-1")
    assert run_on_terminal(command) == re.sub("[\0-\x08\x0b-\x1f\x7f]", "?", piped) != piped


@pytest.mark.parametrize("ranks", [1, 2])
def test_eval_shows_and_erases_progress_only_on_terminal(job, ranks):
    valid = write_tokens(job.directory / "valid.h5", make_random_documents([5 * 32 + 1]))
    job.train()
    arguments = [*job.make_arguments({"data.valid": {"a": valid, "b": valid}}, "eval"), "--json"]
    with open(job.directory / "output", "w") as output:
        terminal_output = run_on_terminal(
            make_command(*arguments, ranks=ranks), "stderr", stdout=output
        )
    assert terminal_output.count(f"{REDRAW}0/10 rows") == 1
    assert terminal_output.endswith(f"{REDRAW}10/10 rows  0:00:00 left{REDRAW}")
    piped = run_longship(*arguments, ranks=ranks)
    assert piped.stderr == ""
    assert json.loads((job.directory / "output").read_text()) == json.loads(piped.stdout)


def test_eval_prints_checkpoint_before_evaluating(job):
    valid = write_tokens(job.directory / "valid.h5", make_random_documents([1_000_000]))
    job.train()
    command = make_command(*job.make_arguments({"data.valid": valid}, "eval"))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=make_environment()
    ) as child:
        heading = child.stdout.readline()
        child.kill()
        assert heading == f"{job.list_checkpoints()[-1]} (step 2)\n"
        assert "targets" not in child.stdout.read()
