"""Runs the executable as a subprocess, and reads its metrics and checkpoints."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import yaml

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("LONGSHIP_BUILD", ROOT / "build")).resolve()
LONGSHIP = BUILD / "longship"
EMULATED = BUILD / "longship-emulated"
HOPPER_FALLBACK_WARNING = "failed their start-up check"

# Allows oversubscribed cores, and restricts MPI to shared memory and loopback.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}

TINY = {
    "model": {"layers": 2, "dim": 32, "heads": 4, "kv_heads": 2, "ffn_dim": 48},
    "data": {"seq_len": 32},
    "train": {"steps": 2, "rows": 2, "precision": "fp32"},
    "optimizer": {"lr": 0.01},
    "run": {"device": "cpu", "threads": 1, "timeout": 120},
}


def make_command(*arguments, ranks=1, program=LONGSHIP):
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks > 1 else []
    return [str(argument) for argument in (*launcher, program, *arguments)]


def make_environment(**variables):
    return {**os.environ, **MPI_ENVIRONMENT, **variables}


def run_longship(*arguments, ranks=1, status=0, program=LONGSHIP, cwd=None, env=None, timeout=300):
    """Runs to completion, and checks the exit status unless `status` is None."""
    result = subprocess.run(
        make_command(*arguments, ranks=ranks, program=program),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
        env=make_environment(**(env or {})),
        timeout=timeout,
        check=False,
    )
    assert status is None or result.returncode == status, (
        f"exit {result.returncode} from {' '.join(result.args)}\n{result.stdout}{result.stderr}"
    )
    # The portable kernels are also correct, so the fallback would hide a Hopper kernel defect.
    if "EMULATOR_HOPPER_FLAW" not in (env or {}):
        assert HOPPER_FALLBACK_WARNING not in result.stderr, result.stderr
    return result


def expect_input_error(*arguments, **options):
    """Checks that the command exits with status 2 and one error message, and returns it."""
    stderr = run_longship(*arguments, status=2, **options).stderr
    lines = [line for line in stderr.splitlines() if line.startswith("longship: ")]
    messages = [line for line in lines if not line.startswith("longship: warning:")]
    assert len(messages) == 1, stderr
    return messages[0]


def run_shell(script, directory, launcher=(), **variables):
    """Runs a script that must succeed, and returns its merged stdout and stderr."""
    result = subprocess.run(
        [*launcher, "bash", "-euc", script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        cwd=directory,
        env=make_environment(**{name: str(value) for name, value in variables.items()}),
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def make_validation_settings(path):
    """Returns settings that validate on `path` and allow overlap with the training data."""
    return {"data.valid": path, "data.valid_overlap": "keep"}


def write_tokens(path, documents, loss_mask=None, dtype="int32", **attributes):
    with h5py.File(path, "w") as file:
        file["tokens"] = np.concatenate(documents).astype(dtype)
        file["offsets"] = np.cumsum([0, *map(len, documents)])
        if loss_mask is not None:
            file["loss_mask"] = np.concatenate(loss_mask).astype("uint8")
        file.attrs.update(attributes)
    return path


def make_random_documents(lengths, vocab=67, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, vocab, length) for length in lengths]


def read_tensors(index_path, group):
    """Returns the unsharded tensors of `group` in an index.h5, by name."""
    with h5py.File(index_path) as file:
        return {name: tensor[...] for name, tensor in file[group].items()}


def count_launches(call_log):
    """Counts launches in an EMULATOR_CALL_LOG file, by kernel name without template arguments."""
    return Counter(line.split()[1].partition("<")[0] for line in call_log.read_text().splitlines())


def format_overrides(settings):
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


class Job:
    """A tiny config, dataset and run in one directory. `settings` maps config keys to overrides."""

    def __init__(self, directory, settings=None, program=LONGSHIP):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.run = self.directory / "run"
        self.config = self.directory / "tiny.yaml"
        self.settings = dict(settings or {})
        self.program = program
        documents = make_random_documents([40, 9, 21, 5, 70, 13, 2, 33, 17, 26, 8, 50])
        tokens = write_tokens(self.directory / "tokens.h5", documents, vocab_size=67)
        config = {section: dict(keys) for section, keys in TINY.items()}
        config["data"]["train"] = str(tokens)
        config["run"]["dir"] = str(self.run)
        self.config.write_text(yaml.safe_dump(config))

    def make_arguments(self, settings=None, name="train"):
        return [name, self.config, *format_overrides({**self.settings, **(settings or {})})]

    def train(self, settings=None, *flags, **options):
        return run_longship(*self.make_arguments(settings), *flags, program=self.program, **options)

    def expect_error(self, settings=None, *flags, **options):
        return expect_input_error(
            *self.make_arguments(settings), *flags, program=self.program, **options
        )

    def evaluate(self, settings=None, *flags, **options):
        arguments = [*self.make_arguments(settings, "eval"), "--json", *flags]
        return json.loads(run_longship(*arguments, program=self.program, **options).stdout)

    def read_metrics(self):
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def list_checkpoints(self):
        return sorted((self.run / "checkpoints").glob("step-????????"))

    def read_tensors(self, group="model"):
        """Returns the tensors of `group` in the latest checkpoint."""
        return read_tensors(self.list_checkpoints()[-1] / "index.h5", group)

    def read_gradients(self):
        return read_tensors(self.run / "gradients" / "index.h5", "gradients")
