"""Commands, flags, help and the version."""

import re

import pytest
from harness import ROOT, Job, expect_input_error, run_longship

FLAGS = {
    "train": ["--rewind"],
    "eval": ["--checkpoint", "--json"],
    "sample": ["--prompt", "--tokens", "--temperature", "--seed"],
    "inspect": ["--verify", "--show", "--json"],
    "plan": ["--ranks", "--hardware", "--search", "--json"],
    "export": ["--dtype", "--max-length", "--tokenizer", "--shard-gb", "--force"],
}


def test_help_lists_commands():
    result = run_longship("--help")
    assert re.findall(r"^  (\w+) ", result.stdout, re.MULTILINE) == [*FLAGS, "prepare"]
    assert result.stderr == ""


@pytest.mark.parametrize("name", FLAGS)
def test_command_help_matches_flags_and_manual(name):
    text = run_longship(name, "--help").stdout
    assert re.findall(r"^  (--[\w-]+) ", text, re.MULTILINE) == FLAGS[name]
    assert run_longship("help", name).stdout == run_longship(name, "x", "-h").stdout == text
    usage = text.splitlines()[0].removeprefix("usage: ")
    assert usage in (ROOT / "docs" / "commands.md").read_text()


def test_train_help_lists_keys_and_defaults():
    text = run_longship("train", "--help").stdout
    assert re.search(r"^  optimizer\.lr +3e-4 ", text, re.MULTILINE)
    assert "run.trace" in text


def test_version_lists_libraries():
    text = run_longship("--version").stdout
    assert re.match(r"longship \d+\.\d+\.\d+\n", text)
    for library in ("oneDNN", "MPI", "HDF5", "libyaml", "Jansson"):
        assert library in text


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "a command is missing"),
        (["trian"], 'did you mean "train"?'),
        (["frobnicate"], "--help"),
        (["plan", "a.yaml", "--ranks", "many"], "integer from 1 up"),
        (["train"], "CONFIG is missing"),
        (["eval", "model.from=a", "data.valid=b"], "CONFIG is missing"),
        (["plan", "configs/sweep.yaml"], "comes with longship, write only sweep"),
        (["export"], "longship: CHECKPOINT is missing"),
        (["export", "run"], "longship: DIRECTORY is missing"),
        (["train", "absent.yaml"], "absent.yaml: No such file"),
        (["train", "."], "Is a directory"),
        (["train", "--", "-a.yaml"], "-a.yaml: No such file"),
        (["train", "a.yaml", "b.yaml"], 'unexpected argument "b.yaml"'),
        (["train", "a.yaml", "--rewnd", "1"], "did you mean --rewind?"),
        (["train", "a.yaml", "--rewind"], "--rewind needs a value"),
        (["train", "a.yaml", "--rewind=-1"], "integer from 0 up"),
        (["train", "a.yaml", "--json"], "unknown flag --json"),
        (["train", "a.yaml", "--optimizer.lr=1"], "an override has no dashes"),
        (["eval", "a.yaml", "--json=1"], "takes no value"),
        (["sample", "run", "--tokens", "1.5"], "an integer"),
        (["sample", "run", "--temperature", "nan"], "a number from 0 up"),
        (["inspect", "run", "a=b"], 'unexpected argument "a=b"'),
    ],
)
def test_invalid_command_line_prints_one_error(tmp_path, arguments, expected_text):
    assert expected_text in expect_input_error(*arguments, cwd=tmp_path)


def test_arguments_parse_in_any_order_and_last_override_wins(tmp_path):
    job = Job(tmp_path)
    run_longship("train", job.config, "train.steps=5", "train.steps=2", "checkpoint.every=1")
    run_longship("train", "--rewind=1", job.config)
    assert [line["step"] for line in job.read_metrics()] == [1, 2]
    assert list(job.run.glob("checkpoints/*/step-00000002"))


def test_config_name_may_contain_equals_sign(job):
    job.config.rename(job.directory / "optimizer.lr=0.01.yaml")
    run_longship("plan", "optimizer.lr=0.01.yaml", cwd=job.directory)


def test_multi_rank_job_prints_help_and_errors_once(tmp_path):
    assert run_longship("eval", "--help", ranks=2).stdout.count("usage:") == 1
    assert "did you mean" in expect_input_error("trian", ranks=2)
    assert "did you mean" in Job(tmp_path).expect_error({"optimizer.lrr": 1}, ranks=2)


@pytest.mark.parametrize("task_count_variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_launch_rejects_tasks_that_mpi_cannot_connect(job, task_count_variable):
    assert "2 tasks that MPI cannot join" in job.expect_error(env={task_count_variable: "2"})
    assert not job.run.exists()
