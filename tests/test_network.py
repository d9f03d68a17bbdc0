"""Two-node jobs. Each node is a network namespace that the test creates, linked by veth pairs."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from comparison import BOUNDS, assert_steps_close, assert_tensors_close
from harness import LONGSHIP, Job, make_environment
from meshes import make_mesh
from processes import TIMEOUT_SECONDS, is_alive, wait_until
from stored import assert_same_run, list_saved_steps

# As in most clusters, the launcher's daemons have one network and the ranks another.
LINKS = {"control": "192.0.2", "fabric": "198.51.100"}

# A mock ssh. It sets the hostname, because MPI identifies a node by its name.
REMOTE_SHELL = """#!/bin/sh
shift
exec ip netns exec {node} unshare --uts sh -c "hostname second; $*"
"""


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


class Cluster:
    def __init__(self, directory):
        self.nodes = [f"longship-{os.getpid()}-{index}" for index in range(2)]
        self.remote_shell = directory / "remote-shell"
        self.remote_shell.write_text(REMOTE_SHELL.format(node=self.nodes[1]))
        self.remote_shell.chmod(0o755)

    def connect(self):
        first, second = self.nodes
        for link, network in LINKS.items():
            run_ip("-n", first, "link", "add", link, "type", "veth", "peer", link, "netns", second)
            for host, node in enumerate(self.nodes, 1):
                run_ip("-n", node, "address", "add", f"{network}.{host}/24", "dev", link)
        for node in self.nodes:
            for link in ("lo", *LINKS):
                run_ip("-n", node, "link", "set", link, "up")

    def set_link(self, link, state):
        run_ip("-n", self.nodes[1], "link", "set", link, state)

    def list_pids(self):
        return [int(pid) for node in self.nodes for pid in run_ip("netns", "pids", node).split()]

    def start(self, job, settings=None):
        hosts = f"{LINKS['control']}.1,{LINKS['control']}.2"
        launcher = [
            "ip",
            "netns",
            "exec",
            self.nodes[0],
            "mpirun",
            "--bind-to",
            "none",
            "-H",
            hosts,
        ]
        variables = make_environment(
            OMPI_MCA_btl="self,tcp",
            OMPI_MCA_btl_tcp_if_include="fabric",
            OMPI_MCA_oob_tcp_if_include="control",
            OMPI_MCA_plm_rsh_agent=str(self.remote_shell),
        )
        with (job.directory / "errors").open("w") as errors:
            return subprocess.Popen(
                [*launcher, LONGSHIP, *job.make_arguments(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=variables,
            )

    def train(self, job, settings=None):
        assert self.start(job, settings).wait(TIMEOUT_SECONDS) == 0, (
            job.directory / "errors"
        ).read_text()


@pytest.fixture
def cluster(tmp_path):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    test_cluster = Cluster(tmp_path)
    with contextlib.ExitStack() as cleanup:
        try:
            for node in test_cluster.nodes:
                run_ip("netns", "add", node)
                cleanup.callback(run_ip, "netns", "delete", node)
            test_cluster.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces here: {error.stderr.strip()}")
        yield test_cluster
        for pid in test_cluster.list_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def test_two_nodes_match_single_rank(tmp_path, cluster):
    single_rank, multi_node = (Job(tmp_path / name, {"run.dump_gradients": True}) for name in "ab")
    single_rank.train()
    cluster.train(multi_node, make_mesh(cp=2))
    assert_steps_close(multi_node.read_metrics(), single_rank.read_metrics(), BOUNDS["fp32"])
    assert_tensors_close(multi_node.read_gradients(), single_rank.read_gradients(), BOUNDS["fp32"])


@pytest.mark.slow
def test_link_failure_aborts_job_and_resume_succeeds(tmp_path, cluster):
    settings = {"train.steps": 10**7, "checkpoint.every": 3, **make_mesh(cp=2)}
    job, uninterrupted = (Job(tmp_path / name, settings) for name in "ab")
    process = cluster.start(job, {"run.timeout": 3})
    wait_until(lambda: job.list_checkpoints() or process.poll() is not None)
    cluster.set_link("fabric", "down")
    assert process.wait(TIMEOUT_SECONDS) == 1
    wait_until(lambda: not cluster.list_pids())
    errors = (job.directory / "errors").read_text()
    for rank in range(2):
        assert f"; rank {rank} does not answer" in errors, errors

    cluster.set_link("fabric", "up")
    stop_settings = {"run.stop_at": list_saved_steps(job)[-1] + 4}
    cluster.train(job, stop_settings)
    uninterrupted.train(stop_settings, ranks=2)
    assert_same_run(job, uninterrupted)


@pytest.mark.slow
def test_ranks_exit_when_launcher_is_also_unreachable(tmp_path, cluster):
    """MPI_Abort then reaches no other rank, and mpirun waits for its daemon until TCP times out."""
    job = Job(tmp_path, {"train.steps": 10**7, "checkpoint.every": 3, "run.timeout": 3})
    process = cluster.start(job)
    wait_until(lambda: job.list_checkpoints() or process.poll() is not None)
    ranks = [pid for pid in cluster.list_pids() if Path(f"/proc/{pid}/exe").resolve() == LONGSHIP]
    assert len(ranks) == 2
    for link in LINKS:
        cluster.set_link(link, "down")
    wait_until(lambda: not any(map(is_alive, ranks)))
    cluster.set_link("control", "up")
    assert process.wait(TIMEOUT_SECONDS) not in (0, 2, 75)
    wait_until(lambda: not cluster.list_pids())
