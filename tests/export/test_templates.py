from pathlib import Path

import pytest
import torch
from torch import nn

from stagecast.graph.export.exporter import export_stage
from stagecast.model.config import Onnx
from stagecast.workflow.store import Store
from tests.nets import mlp
from tests.support import Function, assert_computes, stage_of, with_statistics


@pytest.fixture
def export(tmp_path):
    """Checks the graph against its module, and returns it with the number of templates so far."""

    def run(module, store=tmp_path):
        x = torch.randn(3, 4)
        model, _ = export_stage(
            *stage_of(module, x, onnx_dynamic_axes={"x0": {0: "rows"}}), Onnx(), store and Store(store)
        )
        assert_computes(model, module, x)
        return model.SerializeToString(), len(list(tmp_path.glob("template/*")))

    return run


def test_other_weights_need_no_trace_and_give_the_same_bytes(export, monkeypatch):
    def network():
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))
        layers[3].weight = layers[0].weight
        return with_statistics(layers)

    second = network()
    traced, _ = export(second, store=None)
    export(network())
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("it traced again"))
    assert export(second) == (traced, 1)


def test_values_that_reach_the_graph_by_other_ways_are_never_stale(export):
    for count in (1, 2):
        layer = nn.Linear(4, 4)
        gain = layer.bias.sum().item()
        assert export(Function(lambda self, x, gain=gain: self.layer(x) * gain, layer=layer))[1] == count
    for _ in range(2):
        outside = nn.Linear(4, 4).weight.detach()
        assert export(Function(lambda self, x, outside=outside: self.layer(x) @ outside, layer=layer))[1] == 2


def test_the_checkpoints_of_a_sweep_share_one_trace(project):
    for name in ("first", "second"):
        torch.save(mlp().state_dict(), f"{name}.pt")
    project.configure(model={"target": "tests.nets:mlp"}, checkpoints="*.pt", data={"target": "tests.nets:rows"})
    for model in ("net@first", "net@second"):
        project.make(f"results/{model}/work/export/model.onnx", model=model)
    assert [len(list(Path(".stagecast/store", step).iterdir())) for step in ("template", "export")] == [1, 2]
