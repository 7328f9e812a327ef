import random
from pathlib import Path

import pytest
import torch

from stagecast.model.config import Data
from stagecast.model.samples import model_inputs
from stagecast.model.split import split_frames


@pytest.mark.parametrize("count", [1, 2, 3, 8, 50])
def test_the_split_is_seeded_and_disjoint_unless_it_says_otherwise(tmp_path, count):
    data = Data(target="stagecast.lidar.simulator:SimulatedScenes", args={"frames": count})
    split = split_frames(data, tmp_path)
    assert split == split_frames(data, tmp_path)
    assert min(len(split.calibrate), len(split.verify), len(split.evaluate)) >= 1
    assert split.reused == (count == 1)
    assert split.reused or not set(split.calibrate.indices) & {*split.verify.indices, *split.evaluate.indices}


def test_labels_stay_out_of_the_context():
    assert list(model_inputs({"x": torch.ones(1), "labels": {"anything": "at all"}})) == ["x"]


class Drives(list):
    def __init__(self, scenes):
        super().__init__({"x": torch.ones(1)} for _ in scenes)
        self.scenes = scenes


def test_a_sequence_is_split_into_runs_within_scenes():
    rng = random.Random(0)
    for seed in range(100):
        lengths = [rng.randint(1, 20) for _ in range(rng.randint(1, 4))]
        scenes = [f"scene {number}" for number, length in enumerate(lengths) for _ in range(length)]
        if seed % 2:
            rng.shuffle(scenes)  # two vehicles that drove at the same time
        data = Data(target=f"{__name__}:Drives", args={"scenes": scenes}, sequence=True, seed=seed)
        split = split_frames(data, Path(), quantization_frames=9)
        parts = [split.calibrate, split.verify, split.quantize, split.evaluate]
        distinct = {id(part): part for part in parts}.values()
        assert sorted(index for part in distinct for index in part.indices) == list(range(len(scenes)))
        assert len(split.calibrate.runs()) == len(split.verify.runs()) == 1
        assert max(lengths) < 12 or (len(split.verify), len(split.calibrate)) == (8, 4)
        for run in (run for part in parts for run in part.runs()):
            assert run == [index for index in range(run[0], run[-1] + 1) if scenes[index] == scenes[run[0]]]
        assert len(split.evaluate.runs()) <= len(lengths)


def test_a_source_without_scenes_is_one_sequence():
    source = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 14}}
    split = split_frames(Data(**source, sequence=True), Path())
    assert (split.verify.indices, split.calibrate.indices) == ([*range(8)], [8, 9, 10, 11])
    split = split_frames(Data(**source, calibrate=source, sequence=True), Path(), quantization_frames=6)
    assert (split.calibrate.indices, split.quantize.indices) == ([0, 1, 2, 3], [4, 5])


class PlainFrames:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"x": torch.full((2,), index)}


def test_a_class_with_only_a_length_and_items_is_a_source(tmp_path):
    split = split_frames(Data(target=f"{__name__}:PlainFrames"), tmp_path)
    assert sorted(int(sample["x"][0]) for sample in (*split.calibrate, *split.verify)) == [0, 1, 2]
