"""One rank trains, evaluates and samples as transformers and PyTorch do."""

import numpy as np
import pytest
from comparison import assert_tensors_close
from reference_cases import CASES, EXPECTED, compute_projections, run_longship_case

TOLERANCE = 1e-4


def assert_results_close(actual, expected):
    np.testing.assert_allclose(actual["steps"], expected["steps"], TOLERANCE, equal_nan=False)
    assert_tensors_close(actual["gradients"], expected["gradients"], TOLERANCE)
    assert_tensors_close(actual["weights"], expected["weights"], TOLERANCE)
    np.testing.assert_allclose(
        actual["by_position"], expected["by_position"], TOLERANCE, equal_nan=False
    )
    assert actual["text"] == list(expected["text"])


@pytest.mark.sanitize
@pytest.mark.parametrize("case", CASES)
def test_single_rank_matches_stored_pytorch_results(tmp_path, case):
    actual = run_longship_case(case, tmp_path)
    with np.load(EXPECTED) as stored:
        expected = {field: stored[f"{case}/{field}"] for field in actual}
    for field in ("gradients", "weights"):
        names = sorted(actual[field])
        actual[field] = dict(zip(names, compute_projections(actual[field]), strict=True))
        expected[field] = dict(zip(names, expected[field], strict=True))
    assert_results_close(actual, expected)


@pytest.mark.peer
@pytest.mark.parametrize("case", CASES)
def test_single_rank_matches_pytorch_elementwise(tmp_path, case):
    from reference_pytorch import run_pytorch

    expected = run_pytorch(case, tmp_path / "pytorch")
    assert_results_close(run_longship_case(case, tmp_path / "longship"), expected)
