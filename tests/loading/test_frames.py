import pytest
import torch

from stagecast.errors import DataError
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
    with pytest.raises(DataError, match="'name' is a str"):
        model_inputs({"name": "frame 1"})
