"""This build, installed and then moved: its configs, `prepare`, man page and completion."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import BUILD, ROOT, expect_input_error, run_longship
from preparing import PYTHON, read_documents

SHIPPED_CONFIGS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
SMALL_DATA = ["data.train=text", "data.seq_len=32", "data.valid_fraction=0", "run.threads=1"]
SHORT_RUN = ["train.steps=1", "optimizer=null", "run.device=cpu"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", directory / "first"], check=True)
    return (directory / "first").rename(directory / "moved here")


@pytest.fixture
def run_options(prefix, tmp_path):
    """Options that run the installed program through a symlink, in a directory with a text file."""
    (tmp_path / "text").write_text("The long ship sails north. " * 9)
    (tmp_path / "link").symlink_to(prefix / "bin/longship")
    return {"program": tmp_path / "link", "cwd": tmp_path}


def read_stored_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_shipped_config_is_found_by_name(run_options, tmp_path):
    (tmp_path / "quickstart").mkdir()  # a directory must not shadow the shipped config
    run_longship("train", "quickstart", *SMALL_DATA, *SHORT_RUN, ranks=2, **run_options)
    assert read_stored_config(tmp_path / "runs/quickstart")["model"]["dim"] == 128


def test_extends_prefers_local_file_to_shipped_config(run_options, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.yaml").write_text("extends: sweep")
    (tmp_path / "mine/sweep").write_text("{extends: short-rows, model: {dim: 16}}")
    run_longship("train", "mine/a.yaml", *SMALL_DATA, *SHORT_RUN, **run_options)
    config = read_stored_config(tmp_path / "runs/a")
    assert (config["model"]["dim"], config["train"]["rows"]) == (16, 8)


def test_path_never_resolves_to_shipped_config(run_options):
    for path in ("quickstart.yaml", "./quickstart"):
        assert f"cannot read the config {path}" in expect_input_error("train", path, **run_options)


def test_unknown_config_name_lists_shipped_configs(run_options, prefix, tmp_path):
    listed_names = expect_input_error("train", "quikstart", **run_options).split(
        "These come with longship: "
    )[1]
    assert sorted(listed_names.split(", ")) == SHIPPED_CONFIGS
    (tmp_path / "bin").mkdir()
    standalone_program = shutil.copy(prefix / "bin/longship", tmp_path / "bin")
    assert "missing from ../share/longship" in expect_input_error(
        "train", "quickstart", program=standalone_program
    )


def test_prepare_runs_without_modifying_installation(run_options, prefix, tmp_path):
    before = sorted(prefix.rglob("*"))
    run_longship(
        "prepare", "text", "--tokenizer", "bytes", "--out", "a.h5", env=PYTHON, **run_options
    )
    assert read_documents(tmp_path / "a.h5") == [[256, *(tmp_path / "text").read_bytes(), 257]]
    assert sorted(prefix.rglob("*")) == before
    message = expect_input_error("prepare", env={"PATH": str(tmp_path)}, **run_options)
    assert f"{prefix}/share/longship/prepare" in message


def test_installation_does_not_reference_source_tree(prefix):
    assert not any(path.is_symlink() for path in prefix.rglob("*"))
    assert f"{ROOT}/".encode() not in (prefix / "bin/longship").read_bytes()


def test_ld_library_path_overrides_runpath(prefix: Path, tmp_path: Path) -> None:
    """With DT_RPATH instead of DT_RUNPATH, the loader finds the real library first."""
    for program in (BUILD / "longship", prefix / "bin/longship"):
        dynamic_section = subprocess.check_output(["readelf", "--dynamic", program], text=True)
        assert "(RPATH)" not in dynamic_section
        (library_name,) = re.findall(r"\[(libmpi\.so[.\d]*)\]", dynamic_section)
        invalid_library = tmp_path / library_name
        invalid_library.write_text("not a library")
        env = {"LD_LIBRARY_PATH": str(tmp_path)}
        result = run_longship("--version", program=program, env=env, status=127)
        assert str(invalid_library) in result.stderr


def test_python_package_version_matches_program():
    package = re.search(r'^version = "(.*)"', (ROOT / "prepare/pyproject.toml").read_text(), re.M)
    assert run_longship("--version").stdout.splitlines()[0] == f"longship {package[1]}"


def test_man_page_renders_every_command_flag_and_key(prefix):
    groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", prefix / "share/man/man1/longship.1"]
    page = subprocess.run(groff, capture_output=True, text=True, check=True)
    assert page.stderr == ""
    usages = re.findall(r"^longship (?!prepare).*", (ROOT / "docs/commands.md").read_text(), re.M)
    keys = re.findall(r"^\| `(\w+\.[\w.]+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert len(usages) >= 5 and len(keys) >= 80
    text = " ".join(page.stdout.split())
    assert [part for part in (*usages, *keys, *SHIPPED_CONFIGS) if part not in text] == []
    assert "parallel.cp_method (ring) How ranks exchange keys and values" in text


COMPLETIONS = {
    "tr\t": "train",
    "--v\t": "--version",
    "help ex\t": "help export",
    "train qui\t": "train quickstart",
    "train min\t": "train mine.yaml",
    "train te\ta\t": "train texts/a.yaml",
    "train --rewind 5 qui\t": "train --rewind 5 quickstart",
    "train quickstart --r\t": "train quickstart --rewind",
    "train quickstart --rewind qui\t": "train quickstart --rewind qui",
    "train c par\tcp_m\tal\t": "train c parallel.cp_method=allgather",
    "train c data.shuffle=f\trun.dev\tcu\t": "train c data.shuffle=false run.device=cuda",
    "train c data.train=te\tb\t": "train c data.train=texts/b c.txt",
    "train c model.dim=te\t": "train c model.dim=te",
    "eval c --ch\tte\t": "eval c --checkpoint texts/",
    "export te\t te\t --dtype b\t": "export texts/ texts/ --dtype bf16",
    "export a\\ b c --dtype=fp3\t": "export a b c --dtype=fp32",
    "sample run --te\t": "sample run --temperature",
    "sample run te\t": "sample run te",
    "prepare te\t --chat\t": "prepare texts/ --chat-template",
    "nonsense te\t": "nonsense texts/",
}


def test_tab_completes_in_bash(prefix, tmp_path):
    (tmp_path / "texts").mkdir()
    for name in ("mine.yaml", "mine.txt", "texts/a.yaml", "texts/b c.txt"):
        (tmp_path / name).touch()
    input_lines = [
        f"source '{prefix}/share/bash-completion/completions/longship'",
        'longship() { if [[ $2 == --help ]]; then command longship "$@"; else echo "$*"; fi; }',
        *(f"longship {line}" for line in COMPLETIONS),
    ]
    shell = subprocess.run(
        ["bash", "--norc", "-i"],
        input="\n".join(input_lines) + "\n",
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={"PATH": f"{prefix}/bin:{PYTHON['PATH']}", "INPUTRC": "/dev/null", "HISTFILE": ""},
        start_new_session=True,
        check=True,
    )
    assert shell.stdout.splitlines() == list(COMPLETIONS.values())
    assert not re.search(r"bash: (?!.*(job control|process group))", shell.stderr), shell.stderr
