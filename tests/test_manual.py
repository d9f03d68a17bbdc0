"""Every command in the manual runs as it is written, on less data. See docs/developing.md."""

import re
import shutil
import subprocess

import pytest
import yaml
from harness import run_shell
from manual import NEEDS, PAGES, get_page_name, read_blocks
from manual_runner import UNAVAILABLE_NEEDS, make_shortened_script, make_tier_params, run_blocks


@pytest.mark.parametrize(
    "blocks",
    [tier for page in PAGES for tier in make_tier_params(get_page_name(page), read_blocks(page))],
)
def test_the_commands_run(blocks, tmp_path, request):
    run_blocks(blocks, tmp_path, request)


@pytest.mark.slow
@pytest.mark.peer
def test_root_commands_run_on_a_fresh_debian(fresh_debian, tmp_path):
    """The README's come first, on the bare system and at full length. Then `scripts/test` is known
    to pass, and the other pages' uses of it run only a part."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    script = "failed=\n"
    for page in PAGES:
        blocks = [
            b for b in read_blocks(page) if "root" in b.needs and not b.needs & UNAVAILABLE_NEEDS
        ]
        if blocks:
            script += f"(\n{make_shortened_script(blocks)})\n"
            script += f"(($? == 0)) || failed+=' {get_page_name(page)}'\n"
        if page.name == "README.md":
            script += "export PYTEST_ADDOPTS='-k test_includes' FUZZ_SECONDS=5\n"
            script += "echo 'APT::Get::Assume-Yes true;' | sudo tee /etc/apt/apt.conf.d/yes\n"
    launcher = [*fresh_debian, "--toolchain"]
    run_shell(f'set +e\n{script}echo "failed:$failed"; [[ ! $failed ]]', tmp_path, launcher)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_every_block_is_of_a_known_kind_and_parses(page):
    blocks = read_blocks(page)
    assert 2 * len(blocks) == page.read_text().count("```")
    assert sum(bool(block.needs) for block in blocks) == page.read_text().count("\n<!--")
    for block in blocks:
        assert block.language in ("sh", "python", "yaml", "json", "c", "text"), block.text
        assert block.needs <= NEEDS, block.text
        if block.language == "yaml":
            assert isinstance(yaml.safe_load(block.text), dict), block.text
        if block.language == "sh":
            assert not re.search(r"&&|\|\|", block.as_shell), "a failure would pass unseen"
            subprocess.run(["bash", "-n", "-c", block.text], check=True)
