"""Compares a run with a reference run, tensor by tensor."""

import numpy as np
from harness import LONGSHIP, Job

BOUNDS = {"fp32": 1e-5, "bf16": 2e-2}

# init_std is large so that attention is far from uniform. Adam's epsilon is large so that the
# update is smooth in the gradient: the second step then tests the first step's update.
EXPERIMENT = {
    "model.init_std": 0.15,
    "data.seq_len": 30,
    "data.valid_fraction": 0.2,
    "train.rows": 5,
    "train.steps": 2,
    "optimizer.eps": 0.01,
    "optimizer.clip": 0.5,
    "checkpoint.save": False,
    "checkpoint.every": 1,  # in cases that save, step 2 overlaps the first save
    "run.dump_gradients": True,
}


# 1-D parameters whose gradients suffer cancellation: their norm is a fifth of the median norm.
NEAR_ZERO_IN_BF16 = ("k_proj.bias", "norm.weight")

RESULT_INVARIANT_KEYS = ("train.micro_rows", "checkpoint.save", "run.trace", "run.hopper_kernels")


def compute_tensor_errors(actual, expected, near_zero=()):
    """Returns relative L2 errors by name. Near-zero tensors are scaled by the median norm."""
    assert actual.keys() == expected.keys()
    norms = {name: np.linalg.norm(tensor.astype("float64")) for name, tensor in expected.items()}
    median_norm = np.median([norm for norm in norms.values() if norm != 0])
    assert median_norm > 0
    errors = {}
    for name, tensor in expected.items():
        min_norm = median_norm if name.endswith(near_zero) else 1e-3 * median_norm
        assert actual[name].shape == tensor.shape, name
        difference = actual[name].astype("float64") - tensor
        errors[name] = np.linalg.norm(difference) / max(norms[name], min_norm)
    return errors


def assert_tensors_close(actual, expected, bound, near_zero=()):
    errors = compute_tensor_errors(actual, expected, near_zero)
    excessive_errors = {name: error for name, error in errors.items() if not error <= bound}
    assert not excessive_errors, excessive_errors


def assert_steps_close(actual, expected, bound):
    assert len(actual) == len(expected)
    for actual_step, expected_step in zip(actual, expected, strict=True):
        for field in ("step", "targets", "tokens", "attended_pairs", "lr"):
            assert actual_step[field] == expected_step[field], field
        for field in ("loss", "grad_norm", "valid_loss", "aux_loss", "expert_imbalance"):
            if expected_step.get(field) is None:
                assert actual_step.get(field) is None, field
            else:
                assert (
                    abs(actual_step[field] - expected_step[field]) <= bound * expected_step[field]
                ), field


def count_ranks(settings):
    degrees = [settings.get(f"parallel.{axis}", 1) for axis in ("tp", "cp", "pp", "dp")]
    return int(np.prod(degrees))


def has_experts(settings):
    return settings.get("model.moe.experts", 0) > 0


def is_result_invariant(key):
    return key.startswith(("parallel.", "memory.", "run.d")) or key in RESULT_INVARIANT_KEYS


def get_fixed_routing_program(program):
    return program.with_name(f"{program.name}-fixed-routing")


def assert_equals_one_rank(directory, settings, program=LONGSHIP, env=None):
    """Compares losses, gradient norms and unclipped gradients with those of one CPU rank."""
    precision = settings.get("train.precision", "fp32")
    if precision == "bf16":
        # Compare gradients on identical weights: after an update, some round differently to bf16.
        settings = {"train.steps": 1, **settings}
    has_fixed_routing = "FIXED_ROUTING" in (env or {}) or (
        precision == "bf16" and has_experts(settings)
    )
    programs = [
        get_fixed_routing_program(path) if has_fixed_routing else path
        for path in (LONGSHIP, program)
    ]

    experiment = {key: value for key, value in settings.items() if not is_result_invariant(key)}
    reference = Job(directory / "one-rank", {**EXPERIMENT, **experiment}, programs[0])
    reference.train(env=env)
    job = Job(directory / "mesh", {**EXPERIMENT, **settings}, programs[1])
    job.train(ranks=count_ranks(settings), env=env)
    bound = BOUNDS[precision]
    assert_steps_close(job.read_metrics(), reference.read_metrics(), bound)
    near_zero = NEAR_ZERO_IN_BF16 if precision == "bf16" else ()
    assert_tensors_close(job.read_gradients(), reference.read_gradients(), bound, near_zero)
    return job
