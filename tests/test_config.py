"""Parsing of config files and overrides, and rejection of invalid ones."""

import json

import pytest
import yaml
from harness import ROOT, Job, expect_input_error, make_random_documents, run_longship, write_tokens


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, {"train.steps": 1})


def read_stored_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def resolve_config(job, text, *overrides):
    """Trains with a config that extends the job's with `text`, and returns the stored config."""
    (job.directory / "mine.yaml").write_text(f"extends: tiny.yaml\n{text}")
    run_longship("train", "mine.yaml", *overrides, cwd=job.directory)
    return read_stored_config(job.directory / "runs" / "mine")


def expect_config_error(directory, text, *overrides):
    (directory / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    message = expect_input_error("train", "mine.yaml", *overrides, cwd=directory)
    assert not (directory / "runs").exists()
    return message


def test_config_reference_page_is_up_to_date():
    page = run_longship("train", "--help-config").stdout
    assert page == (ROOT / "docs" / "config.md").read_text(), (
        "run: longship train --help-config > docs/config.md"
    )


def test_numbers_accept_exponents_and_underscores(job):
    config = resolve_config(job, "optimizer: {lr: 3e-4, warmup: 1e4, decay_steps: 10_000}\n")
    assert config["optimizer"]["lr"] == 0.0003
    assert config["optimizer"]["warmup"] == config["optimizer"]["decay_steps"] == 10000
    assert config["optimizer"]["eps"] == 1e-8


def test_extends_merges_maps_replaces_lists_and_resets_nulls(job):
    base = "data: {skip_steps: [7, 8]}\noptimizer: {beta1: 0.5}\ncheckpoint: {keep: 9, every: 9}\n"
    (job.directory / "bases").mkdir()
    (job.directory / "bases" / "base.yaml").write_text(f"extends: ../tiny.yaml\n{base}")
    (job.directory / "mine.yaml").write_text(
        "extends: bases/base.yaml\n"
        "data: {skip_steps: [9]}\n"
        "model: {kv_heads: null, rope: {theta: 50}}\n"
        "checkpoint: null\n"
        "optimizer:\n"
        "  # beta1: 0.7\n"
    )
    run_longship("train", "mine.yaml", "optimizer.lr=null", "train={seed: 4}", cwd=job.directory)
    config = read_stored_config(job.directory / "runs" / "mine")
    assert config["data"]["skip_steps"] == [9]
    assert (config["model"]["kv_heads"], config["model"]["rope"]["theta"]) == (4, 50)
    assert (config["checkpoint"]["keep"], config["checkpoint"]["every"]) == (3, 1000)
    assert (config["optimizer"]["lr"], config["optimizer"]["beta1"]) == (0.0003, 0.5)
    assert (config["train"]["seed"], config["train"]["rows"]) == (4, 2)


@pytest.mark.parametrize(
    ("overrides", "steps", "epochs"),
    [([], None, 1), (["train.steps=1"], 1, None), (["train.steps=null"], None, 1)],
)
def test_steps_and_epochs_clear_each_other(job, overrides, steps, epochs):
    config = resolve_config(job, "train: {epochs: 1}\n", *overrides)
    assert (config["train"]["steps"], config["train"]["epochs"]) == (steps, epochs)


def test_extends_does_not_inherit_run_directory(job):
    assert resolve_config(job, "")["run"]["dir"] == "runs/mine"
    assert not job.run.exists()


def test_stored_config_is_resolved_and_reproduces_run(job):
    unusual_path = write_tokens(
        job.directory / 'a "b": #é.h5', make_random_documents([50]), vocab_size=67
    )
    settings = {
        "run.dir": "{{x}}/lr{optimizer.lr}",
        "optimizer.lr": 0.1 + 0.2,
        "data.train": unusual_path,
    }
    job.train(settings, cwd=job.directory)
    run = job.directory / "{x}" / "lr0.30000000000000004"
    config, text = read_stored_config(run), (run / "config.yaml").read_text()
    assert [config["model"][key] for key in ("head_dim", "vocab", "max_length")] == [8, 67, 32]
    assert config["data"]["train"] == [str(unusual_path)]
    loss = json.loads((run / "metrics.jsonl").read_text())["loss"]

    run.rename(job.directory / "moved")
    run_longship("train", "moved/config.yaml", cwd=job.directory)
    assert (run / "config.yaml").read_text() == text
    assert json.loads((run / "metrics.jsonl").read_text())["loss"] == loss


def test_path_expands_tilde(job):
    job.train({"data.train": "~/tokens.h5"}, env={"HOME": str(job.directory)})
    assert read_stored_config(job.run)["data"]["train"] == [str(job.directory / "tokens.h5")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_config_accepts_windows_encodings(job, encoding):
    byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""
    text = f"{byte_order_mark}# café\n{job.config.read_text()}".replace("\n", "\r\n")
    job.config.write_bytes(text.encode(encoding))
    job.train()
    assert read_stored_config(job.run)["optimizer"]["lr"] == 0.01


@pytest.mark.parametrize(
    ("text", "line", "expected_text"),
    [
        ("parallel:\n  cp: 1\n  cp_metod: ring", 3, 'cp_metod"; did you mean "cp_method"?'),
        ("train:\n  lr: 0.1", 2, '"train.lr"; did you mean "optimizer.lr"?'),
        ("\nseq_len: 8", 2, 'did you mean "data.seq_len"?'),
        ("optimiser: {lr: 1}", 1, 'did you mean "optimizer"?'),
        ("optimizer: {warmup_steps: 1}", 1, 'did you mean "warmup"?'),
        ("model: {rope_theta: 1}", 1, 'did you mean "model.rope.theta"?'),
        ("train: {warmup_steps: 1}", 1, 'did you mean "optimizer.warmup"?'),
        ("train: {global_batch_size: 8}", 1, 'did you mean "rows"?'),
        ("run: {eval_every: 1}", 1, 'did you mean "valid_every"?'),
        ("run: {log_every: 1}", 1, "the keys of that section are dir, device"),
        (
            "checkpoint: {zzz: 1}",
            1,
            "the keys of that section are save, every, every_minutes, keep",
        ),
        (
            "train:\n  seed: 1\n  seed: 2",
            3,
            'repeated key "train.seed", first set at mine.yaml:2',
        ),
        ("train: {seed: 1}\ntrain: {rows: 2}", 2, 'repeated key "train"'),
        ("train: {seed: 1}\ntrain.seed: 2", 2, 'repeated key "train.seed"'),
        ("train:\n  steps: 1\n  epochs: 1", 3, "not both"),
        ("train:\n  steps: 1.5", 2, 'must be an integer from 1 to 99999999, not "1.5"'),
        ("train: {steps: 0}", 1, "from 1 to"),
        ("train: {seed: 99999999999999999999}", 1, "an integer"),
        ("train: {steps: [1]}", 1, "not a list"),
        ("optimizer: {lr: .nan}", 1, "optimizer.lr must be a number from 0 up"),
        ("optimizer: {lr: inf}", 1, "optimizer.lr must be a number"),
        ("optimizer: {lr: -1}", 1, "from 0 up"),
        ("optimizer: {beta2: 1}", 1, "from 0 to below 1"),
        ("optimizer: {schedule: cos}", 1, "one of cosine, constant, linear, wsd"),
        ("data: {shuffle: maybe}", 1, "true or false"),
        ("data:\n  skip_steps:\n  - 1\n  - 0", 4, "integers from 1"),
        ("data: {train: ''}", 1, "a path, or a list of paths"),
        ('data: {train: "a\\0b"}', 1, "zero byte"),
        ("parallel: {dp: 0}", 1, "auto or an integer from 1"),
        ("model: {vocab: 2147483648}", 1, "to 2147483647"),
        ("run: {allow_changes: [lr]}", 1, 'did you mean "optimizer.lr"?'),
        ("run: {dir: 'a{optimizer.rl}'}", 1, 'in run.dir: unknown key "optimizer.rl"'),
        ("run: {dir: 'a{train.steps}'}", 1, "cannot contain {train.steps}"),
        ("run: {dir: 'a{run.dir}'}", 1, "cannot contain {run.dir}"),
        ("run: {dir: 'a{b'}", 1, "unmatched {"),
        ("model:\n  dim:64", 1, "a space after the colon"),
        ("model:\n\tdim: 64", 2, "not tabs"),
        ("model:\n  dim:\xa064\n  heads: 4", 2, "no-break space"),
        ("model:\n\xa0\xa0dim: 64", 2, "no-break space"),
        ("```yaml\nmodel: {dim: 64}\n```", 1, "remove the ```"),
        ("model: {dim: 64", 2, "not valid YAML"),
        ("- a\n- b", 1, "not a config"),
        ("train: {seed: 1}\n---\ntrain: {seed: 2}", 3, "second YAML document"),
        ("model: !include a.yaml", 1, '"!include"'),
        ("model: &a {rope: *a}", 1, "alias *a"),
        ("model: {<<: {dim: 1}}", 1, "merge keys"),
        ("[a]: 1", 1, "a key must be a name"),
        ("\nextends: gone.yaml", 2, "cannot read the config gone.yaml"),
        ("extends: [a, b]", 1, "one config"),
        ("\n# caf\xe9\n".encode("latin-1"), 2, "not text in UTF-8"),
    ],
)
def test_invalid_config_is_rejected_with_line_number(tmp_path, text, line, expected_text):
    message = expect_config_error(tmp_path, text)
    assert message.startswith(f"longship: mine.yaml:{line}: ")
    assert expected_text in message


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [
        ("lr=1", 'did you mean "optimizer.lr"?'),
        ("optimizer.lr=", "has no value"),
        ("optimizer.lr=fast", "must be a number"),
        ("data.skip_steps=[1", "not valid YAML"),
        ("data.train=*.txt", "double quotes"),
        ("extends=a.yaml", "only be set in a file"),
        ("=1", "section.key=value"),
    ],
)
def test_invalid_override_is_named_in_error(tmp_path, override, expected_text):
    message = expect_config_error(tmp_path, "", override)
    assert override in message
    assert expected_text in message


def test_all_unknown_keys_are_reported_together(tmp_path):
    assert expect_config_error(
        tmp_path, "model: {hidden_size: 8}\ntrain: {dtype: bf16}\nzzz: 1"
    ) == (
        'longship: mine.yaml:1: unknown key "model.hidden_size"; did you mean "dim"?'
        ' | mine.yaml:2: unknown key "train.dtype"; did you mean "precision"?'
        ' | mine.yaml:3: unknown key "zzz"'
    )


def test_extends_rejects_cycle(tmp_path):
    (tmp_path / "other.yaml").write_text("extends: ./mine.yaml")
    assert "other.yaml:1: `extends` forms a cycle" in expect_config_error(
        tmp_path, "extends: other.yaml"
    )


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"data.train": None, "data.seq_len": None}, "missing data.train, data.seq_len"),
        ({"model.layers": None, "model.ffn_dim": None}, "missing model.layers, model.ffn_dim"),
        ({"train.steps": None}, "missing train.steps or train.epochs"),
        ({"model.kv_heads": 3}, "model.kv_heads (3) must divide model.heads (4)"),
        ({"model.dim": 30}, "model.heads (4) must divide model.dim (30)"),
        ({"model.head_dim": 7}, "even and at most 256, not 7"),
        ({"model.dim": 2048}, "even and at most 256, not 512"),
        ({"data.seq_len": 2**30, "train.micro_rows": 2}, "at most 2147483647 tokens"),
        ({"train.carry": ["step"]}, "needs a checkpoint in model.from"),
    ],
)
def test_missing_or_inconsistent_keys_are_rejected(job, settings, expected_text):
    assert expected_text in job.expect_error(settings)
    assert not job.run.exists()


def test_vocab_is_required_if_data_has_no_vocab_size(job):
    write_tokens(job.directory / "tokens.h5", make_random_documents([50]))
    assert "missing model.vocab" in job.expect_error()
    job.train({"model.vocab": 70})
    assert job.read_tensors()["model.embed_tokens.weight"].shape == (70, 32)
