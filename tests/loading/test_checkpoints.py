import os

import pytest
import torch

from stagecast.config.schema import Factory
from stagecast.errors import CheckpointError, ConfigError
from stagecast.loading.checkpoints import save_tensors
from stagecast.loading.model import build_model
from tests.nets import mlp

MLP = Factory(target="tests.nets:mlp")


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


def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"0.weight": MakesAFolder()}, tmp_path / "net.pt")
    with pytest.raises(CheckpointError):
        build_model(MLP, tmp_path, tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_truncated_file_is_called_damaged(tmp_path, length):
    torch.save(mlp().state_dict(), path := tmp_path / "net.pt")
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
