"""The environment that scripts/train.sbatch passes to srun. test_slurm.py uses a real Slurm."""

import os
import subprocess

import pytest
from harness import ROOT


@pytest.mark.parametrize("cores", ["8", None])
def test_srun_inherits_cpus_per_task_only_if_set(tmp_path, cores):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "${SRUN_CPUS_PER_TASK-None}"\n')
    srun.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    env |= {"SLURM_CPUS_PER_TASK": cores} if cores else {}
    script = [ROOT / "scripts" / "train.sbatch", "job.yaml"]
    assert subprocess.check_output(script, env=env, text=True) == f"{cores}\n"
