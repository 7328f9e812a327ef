"""Random changes, deletions, interruptions and copies. After each, a run must give what a clean deploy gives.

STAGECAST_SEQUENCES=200 runs more of them.
"""

import contextlib
import itertools
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from stagecast.cli.status import status
from stagecast.errors import StagecastError
from stagecast.hashing import file_hash
from stagecast.runtime.records import by_name
from stagecast.workflow.ledger import LEDGER
from tests.support import Project
from tests.workflow.small import CONFIG, attempts, move_in_older, start, weights

CHOICES = {"weights": (0, 1), "activation": ("ReLU", "Tanh"), "frames": (1, -1), "tolerance": (0.5, 1e-9)}
PLANTED = ("results/mine.csv", "results/net/mine.csv", "results/net/fp16/mine.onnx", "results/net/work/export/mine")
OURS = ("results", ".snakemake", ".stagecast")
RUNS = 3


class PowerCut(Exception):
    pass


def apply(project, state, key):
    value = state[key]
    if key == "weights":
        move_in_older(weights(last=value), "net.pt")
    elif key == "activation":
        project.write("layers.py", f"from torch.nn import {value} as activation\n")
    elif key == "frames":
        move_in_older(value * torch.linspace(-1, 1, 80).view(2, 5, 8), "frames.pt")
    else:
        project.configure(**CONFIG, verification={"tolerance": value})


def run(project):
    """What was published, without the engines: two builds of one graph need not give the same bytes."""
    try:
        project.make("engines")
    except StagecastError as error:
        assert "verification failed" in str(error)
    report = project.report()
    assert all(file_hash(Path("results/net/fp16", name)) == known for name, known in report.files.items())
    files = {name: known for name, known in by_name(report.files).items() if not name.endswith(".engine")}
    return report.verdict, files, [check.findings for check in report.checks]


@pytest.fixture(scope="module")
def clean_deploy(tmp_path_factory):
    known = {}

    def result(state):
        if (key := tuple(state.values())) not in known:
            project = start(Project(tmp_path_factory.mktemp("clean")))
            with contextlib.chdir(project.folder):
                for name in state:
                    apply(project, state, name)
                known[key] = run(project)
        return known[key]

    return result


def our_paths(generator):
    """Neither the planted files nor the ledgers: without both a ledger and a record, a run stops and asks."""
    paths = sorted(path for root in OURS for path in (Path(root), *Path(root).rglob("*")) if path.exists())
    paths = [path for path in paths if str(path) not in PLANTED and path.name != LEDGER]
    depth = generator.choice([1, 2, 3, 4, 9])
    return [path for path in paths if len(path.parts) <= depth]


def delete(project, generator):
    for path in generator.sample(paths := our_paths(generator), min(len(paths), 2)):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def damage(project, generator):
    files = [path for path in our_paths(generator) if path.suffix in (".onnx", ".engine", ".safetensors", ".json")]
    for path in generator.sample(files, min(len(files), 1)):
        os.truncate(path, 7)


def interrupt(project, generator):
    """The run ends at one of its renames, and from then on nothing more is written."""
    calls, last, replace = itertools.count(), generator.randrange(70), Path.replace

    def replace_until_the_cut(path, target):
        if next(calls) >= last:
            raise PowerCut
        return replace(path, target)

    with mock.patch.object(Path, "replace", replace_until_the_cut), contextlib.suppress(Exception):
        project.make("engines")


def copy_back(project, generator):
    """One of our folders, or a part of one, as it was before an earlier run."""
    if snapshots := sorted(project.folder.parent.glob("snapshot*")):
        part = generator.choice([*OURS, "results/net/work", "results/net/work/jobs", "results/net/work/fp16"])
        if (source := generator.choice(snapshots) / part).exists():
            shutil.rmtree(part, ignore_errors=True)
            shutil.copytree(source, part, copy_function=generator.choice([shutil.copy, shutil.copy2]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("STAGECAST_SEQUENCES", 5))))
def test_any_history_ends_as_a_clean_deploy_does(deployed, clean_deploy, seed):
    generator, state = random.Random(seed), {key: values[0] for key, values in CHOICES.items()}
    apply(deployed, state, "tolerance")
    for number in range(RUNS):
        shutil.copytree(deployed.folder, deployed.folder.parent / f"snapshot{number}")
        for event in generator.choices([None, None, delete, damage, interrupt, copy_back], k=4):
            if event:
                event(deployed, generator)
            else:
                key = generator.choice(list(CHOICES))
                state[key] = generator.choice(CHOICES[key])
                apply(deployed, state, key)
        planted = [deployed.write(name, "mine") for name in PLANTED]
        is_current = all("up to date" in line for line in status(None) if "overview" not in line)
        before = attempts().keys()

        assert run(deployed) == clean_deploy(state)
        ran = {record.step for attempt, record in attempts().items() if attempt not in before and not record.error}
        assert not (is_current and ran - {"page"}), "status called it up to date"
        assert [path.read_text() for path in planted] == ["mine"] * len(planted)
        assert "up to date" in next(status(None))
