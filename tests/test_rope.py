"""RoPE scaling's keys and limits. test_transformers.py compares it with transformers."""

import pytest
from harness import make_validation_settings


def make_rope_settings(**keys):
    return {f"model.rope.{key}": value for key, value in keys.items()}


def test_scaling_limits_equal_unscaled_and_linear_rope(job):
    job.settings = {**make_validation_settings(job.directory / "tokens.h5"), "model.init_std": 0.3}
    job.train()

    def evaluate_loss(**keys):
        return job.evaluate(make_rope_settings(**keys))["loss"]

    unscaled, linear = evaluate_loss(), evaluate_loss(scaling="linear", factor=4)
    assert abs(unscaled - linear) > 1e-3
    llama3 = {"scaling": "llama3", "factor": 4}
    assert evaluate_loss(**llama3, original_length=10**9) == unscaled
    assert evaluate_loss(**llama3, original_length=1) == linear
    assert evaluate_loss(**llama3) not in (unscaled, linear)
    yarn = {"scaling": "yarn", "factor": 4, "original_length": 2 * 10**6}
    assert evaluate_loss(**yarn, attention_factor=1) == unscaled
    assert evaluate_loss(**yarn) == evaluate_loss(**yarn, attention_factor=1.1386294361) != unscaled


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        (
            make_rope_settings(factor=2),
            "model.rope.factor has no effect while model.rope.scaling is none",
        ),
        (
            make_rope_settings(scaling="linear", factor=2, beta_fast=8),
            "model.rope.beta_fast has no effect",
        ),
        (make_rope_settings(scaling="linear"), "needs model.rope.factor"),
        (make_rope_settings(scaling="yarn", factor=2), "missing model.rope.original_length"),
        (make_rope_settings(scaling="yarn", factor=2, original_length=8, theta=1), "theta above 1"),
        (
            make_rope_settings(scaling="llama3", factor=2, original_length=8, low_freq_factor=4),
            "must be below",
        ),
    ],
)
def test_train_rejects_keys_inconsistent_with_scaling(job, keys, expected_message):
    assert expected_message in job.expect_error(keys)
