"""Jobs in the instrumented build, which poisons memory and logs transfers for deadlock
detection."""

import pytest
from comparison import EXPERIMENT, assert_equals_one_rank, count_ranks
from harness import BUILD, Job, make_random_documents, write_tokens
from meshes import FEATURES, SHAPE, format_case_name, make_mesh, make_pairwise_cover

INSTRUMENTED = BUILD / "longship-instrumented"
EXPERTS = {"model.moe.experts": 8, "model.moe.ffn_dim": 12}


@pytest.mark.parametrize(
    "case",
    [
        make_mesh(cp=4, cp_method="ring", cp_layout="contiguous"),
        make_mesh(cp=4, cp_method="allgather", cp_layout="zigzag"),
        make_mesh(cp=4, cp_method="ulysses"),
    ],
    ids=format_case_name,
)
def test_padded_sequence_reads_no_poisoned_memory(tmp_path, case):
    tokens = write_tokens(tmp_path / "row.h5", make_random_documents([13]), vocab_size=67)
    settings = {"data.train": tokens, "data.seq_len": 32, "data.valid_fraction": 0, "train.rows": 1}
    assert_equals_one_rank(tmp_path, {**settings, **case}, INSTRUMENTED)


def test_idle_experts_read_no_poisoned_memory(tmp_path):
    settings = {**EXPERTS, **make_mesh(dp=4, ep=4)}
    job = assert_equals_one_rank(tmp_path, settings, INSTRUMENTED, {"FIXED_ROUTING": "first"})
    used_experts = {
        name.split(".")[5]
        for name, g in job.read_gradients().items()
        if "experts" in name and g.any()
    }
    assert used_experts == {"0", "1"}


def parse_transfer_line(line):
    group, *fields = line.split()
    transfers = [word.split(":") for word in fields]
    members = [int(rank) for rank in group.split(",")]
    return members, [(name, int(peer), int(size)) for name, peer, size in transfers]


def match_transfers(queues, rank):
    """Completes the transfers in `rank`'s first batch that its blocked peers match. Returns whether
    any completed."""
    members, transfers = queues[rank][0]
    blocked_peers = {
        m: queues[m][0][1] for m in members if queues[m] and queues[m][0][0] == members
    }
    initial_count = len(transfers)
    if transfers[0][1] < 0 and [blocked_peers.get(m) for m in members] == [transfers] * len(
        members
    ):
        for peer_transfers in blocked_peers.values():
            peer_transfers.clear()
    for name, peer, size in list(transfers):
        receives = [each for each in blocked_peers.get(peer, []) if each[:2] == ("receive", rank)]
        if name == "send" and receives:
            assert receives[0][2] == size
            transfers.remove((name, peer, size))
            blocked_peers[peer].remove(receives[0])
    for member, peer_transfers in blocked_peers.items():
        if not peer_transfers:
            queues[member].pop(0)
    return len(transfers) < initial_count


def find_deadlocked_ranks(logs):
    """Replays `logs` without buffering: a rank blocks on its batch, a collective on its group."""
    queues = [[parse_transfer_line(line) for line in log] for log in logs]
    while any(queues[rank] and match_transfers(queues, rank) for rank in range(len(queues))):
        pass
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def test_replay_detects_send_and_collective_deadlocks():
    deadlocked_logs = [["0,1 send:1:4", "0,1 receive:1:4"], ["0,1 send:0:4", "0,1 receive:0:4"]]
    assert find_deadlocked_ranks(deadlocked_logs).keys() == {0, 1}
    assert not find_deadlocked_ranks([["0,1 send:1:4 receive:1:4"], ["0,1 send:0:4 receive:0:4"]])
    a, b, c = (f"{group} reduce:-1:4" for group in ("0,1", "1,2", "0,2"))
    assert find_deadlocked_ranks([[a, c], [b, a], [c, b]]).keys() == {0, 1, 2}
    assert not find_deadlocked_ranks([[a, c], [a, b], [b, c]])


def assert_no_deadlock(directory, case):
    (directory / "order").mkdir()
    job, ranks = Job(directory, {**EXPERIMENT, **case}, INSTRUMENTED), count_ranks(case)
    job.train(ranks=ranks, env={"RECORD_TRANSFERS": str(directory / "order")})
    logs = [(directory / "order" / str(rank)).read_text().splitlines() for rank in range(ranks)]
    assert ranks == 1 or all(any(" sum:" not in line for line in log) for log in logs)
    assert find_deadlocked_ranks(logs) == {}


def test_blocking_transfers_do_not_deadlock(tmp_path):
    replicated_settings = {
        "model.tie_embeddings": True,
        "model.kv_heads": 1,
        "memory.recompute": "full",
    }
    mesh = make_mesh(tp=2, cp=2, pp=2, ep=2, virtual_stages=2)
    assert_no_deadlock(tmp_path, {**SHAPE, **EXPERTS, **replicated_settings, **mesh})


@pytest.mark.slow
@pytest.mark.parametrize("case", make_pairwise_cover(FEATURES, 8), ids=format_case_name)
def test_blocking_transfers_do_not_deadlock_for_all_feature_pairs(tmp_path, case):
    assert_no_deadlock(tmp_path, case)
