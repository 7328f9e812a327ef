import argparse
import os
from functools import partial

import numpy as np
import pytest
import torch

from stagecast.errors import CheckpointError, ConfigError
from stagecast.model.building import build_model
from stagecast.model.checkpoints import load_strictly, read_checkpoint, save_tensors
from stagecast.model.config import Checkpoint, Factory
from tests.nets import mlp

MLP = Factory(target="tests.nets:mlp")


@pytest.fixture(params=["zip", "legacy"])
def torch_save(request):
    return partial(torch.save, _use_new_zipfile_serialization=request.param == "zip")


def test_tensors_of_any_type_and_layout_are_read_as_they_were_saved(tmp_path, torch_save):
    values = torch.randn(4, 6) * 50
    types = ("float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
    state = {name: values.to(getattr(torch, name)) for name in types}
    state |= {"whole": values, "view": values.T[1::2, 1:], "scalar": torch.tensor(3), "empty": torch.zeros(0, 2)}
    state["parameter"] = torch.nn.Parameter(values.clone())
    torch_save(state, tmp_path / "net.pt")
    torch.testing.assert_close(read_checkpoint(tmp_path / "net.pt"), state, rtol=0, atol=0)


def test_a_model_that_was_saved_whole_is_explained(tmp_path, torch_save):
    torch_save(mlp(), tmp_path / "net.pt")
    with pytest.raises(CheckpointError, match=r"Save model\.state_dict"):
        read_checkpoint(tmp_path / "net.pt")


@pytest.mark.parametrize("save", [torch.save, lambda state, path: torch.save({"state_dict": state, "epoch": 3}, path)])
def test_weights_load(tmp_path, save):
    state = mlp(16).state_dict()
    save(state, tmp_path / "net.pt")
    save_tensors(tmp_path / "net.safetensors", state)
    for name in ("net.pt", "net.safetensors"):
        torch.testing.assert_close(build_model(MLP, tmp_path, tmp_path / name, seed=5).state_dict(), state)


def test_missing_extra_and_misshapen_keys_are_all_named(tmp_path):
    state = mlp().state_dict()
    state["extra"] = state.pop("0.bias")
    state["2.bias"] = torch.ones(3)
    torch.save(state, tmp_path / "net.pt")
    with pytest.raises(
        CheckpointError,
        match=r"(?s)missing from the file: 0.bias.*not in the model: extra.*2.bias \(file \[3\]",
    ):
        build_model(MLP, tmp_path, tmp_path / "net.pt")


def test_loading_runs_no_code(tmp_path, torch_save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch_save({"0.weight": MakesAFolder()}, tmp_path / "net.pt")
    with pytest.raises(CheckpointError):
        build_model(MLP, tmp_path, tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_truncated_file_is_called_damaged(tmp_path, length, torch_save):
    torch_save(mlp().state_dict(), path := tmp_path / "net.pt")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CheckpointError, match="damaged"):
        build_model(MLP, tmp_path, path)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Factory(target="no_such_module:f"), "No module named"),
        (Factory(target="tests.nets:mpl"), "Did you mean 'mlp'"),
        (Factory(target="tests.nets:mlp", args={"widht": 3}), "args.widht. Did you mean 'width'"),
        (Factory(target="tests.nets:rows"), "gave a list"),
    ],
)
def test_a_wrong_target_is_explained(tmp_path, factory, message):
    with pytest.raises(ConfigError, match=message):
        build_model(factory, tmp_path)


class ConfigDict(dict):
    pass


def loaded(path, **options):
    checkpoint, model = Checkpoint(path=str(path), **options), mlp()
    load_strictly(model, read_checkpoint(path, checkpoint.key, checkpoint.rename), path)
    return model.state_dict()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_half_weights_and_a_frameworks_metadata_are_no_obstacle(tmp_path, prefix, torch_save):
    state = mlp().half().state_dict()
    metadata = {"config": ConfigDict(a=argparse.Namespace(b=tmp_path)), "history": np.ones(3), "best": np.float32(1)}
    torch_save(
        {"meta": metadata, "state_dict": {prefix + key: value for key, value in state.items()}}, tmp_path / "a.pth"
    )
    torch.testing.assert_close(loaded(tmp_path / "a.pth"), state, check_dtype=False)


def test_key_picks_the_weights_and_rename_maps_their_names(tmp_path):
    state = mlp().state_dict()
    averaged = {"steps": torch.ones(1), **{f"net.layer{key}": value for key, value in state.items()}}
    torch.save({"model": mlp().state_dict(), "ema": {"weights": averaged}}, path := tmp_path / "a.pt")
    rename = {r"^net\.": "", r"^layer(\d)": r"\1", "steps": None}
    torch.testing.assert_close(loaded(path, key="ema.weights", rename=rename), state)
    with pytest.raises(CheckpointError, match=r"holds model, ema\. Name the weights with checkpoint\.key"):
        loaded(path)
    with pytest.raises(CheckpointError, match="Did you mean 'ema'"):
        loaded(path, key="emma")
    with pytest.raises(CheckpointError, match="rename gives both"):
        loaded(path, key="model", rename={r"^\d": "0"})
