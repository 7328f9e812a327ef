"""What cannot be a graph is refused, at the user's own line."""

import pytest
import torch
from torch.nn import functional

from stagecast.errors import ExportError
from stagecast.graph.export.source_lines import users_line
from stagecast.model.nesting import NotData, flatten
from tests.support import Function, assert_computes, exported

ROWS = {"onnx_dynamic_axes": {"x0": {0: "rows"}}}
both_exporters = pytest.mark.parametrize("dynamo", [True, False])


def assert_refused_at_its_line(function, dynamo, reason=""):
    line = function.__code__.co_firstlineno
    with pytest.raises(ExportError, match=rf"(?s){reason}.*test_refusals\.py:{line}\n +.*lambda"):
        exported(Function(function), torch.rand(4, 4), dynamo=dynamo, **ROWS)


@both_exporters
def test_a_branch_on_values_is_not_baked_in(dynamo):
    assert_refused_at_its_line(lambda self, x: x / 255 if x.abs().max() > 10 else x, dynamo)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * x.max().item(),
        lambda self, x: x * float(x[0, 0]),
        lambda self, x: x[: int(x.sum())],
        lambda self, x: x * x[0].tolist()[0],
        lambda self, x: x * torch.from_numpy(x.numpy()),
        lambda self, x: x * torch.tensor([x[0, 0], 1, 2, 3]),
        lambda self, x: x * len(x[x > 0.5]),
        lambda self, x: x * 2 if x.nonzero().shape[0] > 3 else x,
        lambda self, x: x * 2 if torch.equal(x, x.abs()) else x,
    ],
)
def test_the_tracer_takes_no_value_into_python(function):
    assert_refused_at_its_line(function, dynamo=False, reason="values into Python")


@both_exporters
def test_bicubic_sampling_of_a_volume_is_refused(dynamo):
    module = Function(lambda self, volume, grid: functional.grid_sample(volume, grid, "bicubic", align_corners=True))
    with pytest.raises(ExportError, match="grid_sample of a volume with mode='bicubic'"):
        exported(module, torch.rand(1, 1, 4, 4, 4), torch.rand(1, 2, 2, 2, 3), dynamo=dynamo)


def test_the_tracer_may_read_sizes_and_weights():
    def forward(self, x):
        assert x.shape[1] == 4 and len(x) and torch.ones_like(x).all()
        return self.layer(x) * int(x.size(1)) * self.layer.bias[0].item() * self.layer.bias.type_as(x)[1].item()

    module = Function(forward, layer=torch.nn.Linear(4, 4))
    assert_computes(exported(module, torch.rand(4, 4), **ROWS), module, torch.rand(7, 4))


@both_exporters
def test_an_operator_that_onnx_lacks_names_its_line(dynamo):
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    with pytest.raises(ExportError, match=r"(?s)svd.*test_refusals\.py:\d+\n +return torch\.linalg\.svdvals"):
        exported(Spectrum(), torch.rand(4, 4), dynamo=dynamo)


@both_exporters
def test_an_argument_that_the_export_would_lose_is_refused(dynamo):
    assert_refused_at_its_line(lambda self, x: functional.avg_pool2d(x[None], 2, divisor_override=3), dynamo, "divisor")
    assert_refused_at_its_line(lambda self, x: functional.dropout(x), dynamo, "is random")


@both_exporters
def test_random_numbers_stay_out_of_graphs(dynamo):
    with pytest.raises(ExportError, match="draws random numbers"):
        exported(Function(lambda self, x: x + torch.rand_like(x)), torch.rand(4), dynamo=dynamo)


def test_a_line_of_stagecast_is_not_taken_for_the_users():
    with pytest.raises(NotData) as raised:
        flatten(object())
    assert users_line(raised.value).startswith(__file__)
