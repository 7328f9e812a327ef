"""The tutorial and the how-to pages, followed block by block as a reader would follow them.

A block that starts with `# NAME` is saved as that file, and one with `# add to NAME` is appended to it. A diff is
applied. A shell block is run, and a text block must match what the shell block before it printed.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import HAS_GPU, ROOT, code_blocks

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"[-+ ]?\d+(\.\d*)*(e[-+]\d+)?")
LEFT_OUT = "..."


def save(block):
    heading = re.match(r"# (add to )?(\S+)\n", block)
    assert heading, f"this block names no file:\n{block}"
    path = Path(heading[2])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if heading[1] else "w") as file:
        file.write(block)


def apply_diff(block):
    heading, *lines = block.splitlines(keepends=True)
    path = Path(heading.removeprefix("--- ").strip())
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    after = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert path.read_text().count(before) == 1, before
    path.write_text(path.read_text().replace(before, after))


def run(commands):
    """In the C locale, so that `ls` sorts as on the page."""
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": programs, "LC_ALL": "C.UTF-8"}
    return subprocess.run(
        ["sh", "-ec", commands], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def wording(line):
    """A line without its numbers and the widths of its columns, which differ from run to run."""
    return re.sub(r"[\s-]+", "", NUMBER.sub("#", line))


def assert_shows(shown, printed):
    lines = [wording(line) for line in printed.splitlines()]
    for line in shown.splitlines():
        pattern = ".*".join(re.escape(wording(part)) for part in line.split(LEFT_OUT))
        assert any(re.fullmatch(pattern, each) for each in lines), f"the page shows\n{line}\nbut got\n{printed}"


def follow(page, until=None):
    text = (ROOT / "docs" / page).read_text()
    blocks = BLOCK.findall(text[: text.index(until)] if until else text)
    for (language, block), (_, following) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "sh":
            result = run(block)
            is_meant_to_fail = "FAILED" in following
            assert bool(result.returncode) == is_meant_to_fail, result.stdout
        elif language == "text":
            if not HAS_GPU:  # the pages show a run without one
                assert_shows(block, result.stdout)
        elif language == "diff":
            apply_diff(block)
        else:
            save(block)


def test_the_tutorial_ends_with_a_bundle_that_loads_by_itself(project):
    follow("tutorial.md")
    result = run("rm -r deploy my_model.py && python use_bundle.py")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", ["failed-gate", "not-all-in-engines", "faster"])
def test_a_how_to_page_works_as_written(project, page):
    follow(f"how-to/{page}.md")


@pytest.mark.slow
def test_the_transformers_page_works_as_written(project):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained("distilbert/distilbert-base-uncased")
    except OSError:
        pytest.skip("DistilBERT cannot be downloaded")
    follow("how-to/transformers.md")


@pytest.mark.slow
def test_the_autoware_page_works_up_to_the_vehicle(project):
    project.stagecast("init")
    follow("how-to/autoware.md", until="## 3.")


@pytest.mark.slow
def test_the_example_of_adding_a_step_runs_in_a_copy_of_stagecast(project, tmp_path, monkeypatch):
    page, clone = "docs/architecture.md", tmp_path / "clone"
    for name in ("lib", "workflow", "profiles"):
        shutil.copytree(ROOT / name, clone / name)
    shutil.copy(ROOT / "Snakefile", clone)
    monkeypatch.setenv("PYTHONPATH", str(clone / "lib"))

    step, script = code_blocks(page, "python")
    (clone / "lib/stagecast/workflow/steps/count_nodes.py").write_text(step)
    (clone / "workflow/scripts/count_nodes.py").write_text(script)
    with (clone / "workflow/rules/export.smk").open("a") as rules:
        rules.write("\n\n" + code_blocks(page, "snakemake")[0])

    project.copy_example("two_graphs")
    assert_shows(code_blocks(page, "text")[0], run(code_blocks(page, "sh")[0]).stdout)
