"""A single-node Slurm cluster, with its own directory and network namespace."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import LONGSHIP, make_environment

TIMEOUT_SECONDS = 240
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter")

# If 127.0.0.1 is the only address, the C library fails to resolve Slurm's host names.
NAMESPACE = "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo"

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
TmpFS={directory}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Cluster:
    def __init__(self, directory, namespace_pid):
        self.directory = directory
        self.nsenter_prefix = ["nsenter", f"--target={namespace_pid}", "--net", "--uts"]
        self.env = {
            **{name: value for name, value in make_environment().items() if "SLURM" not in name},
            "SLURM_CONF": str(directory / "slurm.conf"),
            "LONGSHIP": str(LONGSHIP),
        }

    def run(self, *arguments, check=True):
        result = subprocess.run(
            [*self.nsenter_prefix, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=self.directory,
            env=self.env,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def job(self, job_id):
        """Returns the fields of `scontrol show job`."""
        arguments = self.run("scontrol", "show", "job", job_id).stdout.split()
        return dict(field.split("=", 1) for field in arguments if "=" in field)

    def finish(self, job_id):
        wait_until(lambda: not self.run("squeue", "--noheader").stdout)
        return self.job(job_id)

    @contextlib.contextmanager
    def daemon(self, *arguments):
        with (self.directory / f"{arguments[0]}.out").open("w") as log:
            process = subprocess.Popen(
                [*self.nsenter_prefix, *arguments],
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=self.env,
            )
        try:
            yield
        finally:
            process.terminate()
            process.wait(TIMEOUT_SECONDS)


@contextlib.contextmanager
def cluster(directory: Path):
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs root, and scripts/setup --test --slurm")
    (directory / "slurm.conf").write_text(CONFIG.format(directory=directory))
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    file_flags = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    namespace_command = [
        "unshare",
        "--net",
        "--uts",
        "sh",
        "-c",
        f"{NAMESPACE} && echo ready && exec cat",
    ]
    with contextlib.ExitStack() as stack:
        namespace_process = stack.enter_context(
            subprocess.Popen(namespace_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if not namespace_process.stdout.readline():
            pytest.skip("cannot make a network namespace here")
        slurm = Cluster(directory, namespace_process.pid)
        socket = directory / "munge.socket"
        stack.enter_context(
            slurm.daemon("munged", "-F", "--force", f"--socket={socket}", *file_flags)
        )
        wait_until(socket.exists)
        stack.enter_context(slurm.daemon("slurmctld", "-D"))
        stack.enter_context(slurm.daemon("slurmd", "-D"))
        wait_until(lambda: slurm.run("sinfo", "-ho", "%t", check=False).stdout == "idle\n")
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--partition=all")
            wait_until(lambda: not slurm.run("squeue", "--noheader").stdout)
