"""A sparse network as stages of a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagecast import Backend, Capacity, GraphStage, StageContext, TorchStage
from stagecast.errors import ConfigError, choices
from stagecast.lidar.sparse.convert import deployable_copy
from stagecast.lidar.sparse.forms import GivenTables, TritonTables
from stagecast.lidar.sparse.layout import Layout
from stagecast.lidar.sparse.modules import INPUT_LEVEL, Form, level_after, using
from stagecast.model.stages import Stage

FORMS = ("standard", "plugin")


class _OnTables(nn.Module):
    """The network as a graph: it takes the features, then the tables and counts called `names`."""

    def __init__(self, network: nn.Module, layout: Layout, names: Sequence[str], form: type[GivenTables]) -> None:
        super().__init__()
        self.network = network
        self.layout = layout
        self.names = names
        self.form = form

    def forward(self, features: torch.Tensor, *given: torch.Tensor) -> Any:
        # The tables replace the indices. A sparse tensor still wants some, but reads only their shape.
        indices = torch.empty_like(features[:, :1], dtype=torch.int32).expand(-1, 4)
        tables = dict(zip(self.names, given, strict=True))
        with using(self.form(self.layout, tables)):
            return self.network(features, indices)


class _WithPlugin(nn.Module):
    """The network as a graph that exports as the plugin's nodes, and otherwise runs in PyTorch."""

    def __init__(self, network: nn.Module, do_sort: bool) -> None:
        super().__init__()
        self.network = network
        self.do_sort = do_sort

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> Any:
        from stagecast.lidar.sparse.plugin import PluginNodes

        if torch.jit.is_tracing():
            raise ConfigError("onnx.dynamo: the plugin form of sparse convolution needs it to be true.")
        form = PluginNodes(self.do_sort) if torch.onnx.is_in_onnx_export() else Form()
        with using(form):
            return self.network(features, indices)


def sparse_stages(
    name: str,
    network: nn.Module,
    channels: int,
    inputs: tuple[str, str],
    outputs: Sequence[str],
    capacities: Sequence[int],
    count: str | None = None,
    form: str = "standard",
    do_sort: bool = True,
    fuse_bias: bool = True,
    **fields: Any,
) -> list[Stage]:
    """The stages that run a sparse network on one frame: a TorchStage that prepares its inputs, and its GraphStage.

    Args:
        name: The graph's name, which also starts the names of the entries that the stages add to the context.
        network: Called as `network(features [N, channels], indices [N, 4])`. The stages run a copy of it.
        channels: The width of the features.
        inputs: The context's names for the features and the indices.
        outputs: The names for what the network returns.
        capacities: The most voxels at the input and after each strided convolution. The last serves for the rest.
        count: If the inputs are padded, the name of the context's entry with their true number of rows.
        form: `standard` exports standard ONNX operators, which read neighbour tables that the TorchStage builds.
            `plugin` exports the nodes of Autoware's sparse convolution plugin.
        do_sort: The plugin's attribute of that name, which changes only its speed.
        fuse_bias: Whether the plugin's products add the bias. Without, they have the five inputs that all its
            releases take.
        fields: Further arguments of the GraphStage.

    Raises:
        ConfigError: The form is unknown.
        DeclarationError: The network has a sparse layer that is not supported, or runs no sparse convolution.
    """
    if form not in FORMS:
        raise ConfigError(f"sparse convolution has no form '{form}'. {choices(form, FORMS)}")
    # The trial passes run on the CPU, so that a GPU loads no library for them.
    example = torch.ones(2, channels), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]], dtype=torch.int32)
    deployed = deployable_copy(network, example)
    layout = Layout.of(name, deployed, example, capacities)
    deployed.to(next(network.parameters()).device)
    if form == "plugin":
        return _plugin_stages(layout, _WithPlugin(deployed, do_sort), inputs, outputs, count, fuse_bias, fields)

    features = f"{name}_features"
    axes = {table: {0: layout.axis(level_after(*use))} for use, table in layout.convolutions.items()}
    given = [*axes, *layout.dense.values(), *map(layout.count, layout.limits)]

    def build_tables(context: StageContext) -> dict[str, torch.Tensor]:
        rows, indices = (context[each] for each in inputs)
        true_count = context[count] if count else None
        if not len(rows):
            # An engine takes no empty input, so an empty frame becomes one row of padding.
            rows = rows.new_zeros(1, channels)
            indices = indices.new_zeros(1, 4)
            true_count = indices.new_zeros(())
        return {features: rows, **layout.build(indices, true_count)}

    return [
        TorchStage(f"{name}_tables", build_tables),
        GraphStage(
            name,
            _OnTables(deployed, layout, given, GivenTables),
            inputs=(features, *given),
            outputs=outputs,
            onnx_dynamic_axes={features: {0: layout.axis(INPUT_LEVEL)}, **axes},
            capacities={
                layout.axis(level): Capacity(limit, layout.count(level)) for level, limit in layout.limits.items()
            },
            trims_padding=True,
            accelerated=_OnTables(deployed, layout, given, TritonTables),
            **fields,
        ),
    ]


def _plugin_stages(
    layout: Layout,
    module: nn.Module,
    inputs: tuple[str, str],
    outputs: Sequence[str],
    count: str | None,
    fuse_bias: bool,
    fields: dict[str, Any],
) -> list[Stage]:
    from stagecast.lidar.sparse.plugin import GEMM, fold_bias_and_relu

    names = (f"{layout.name}_features", f"{layout.name}_indices")
    axis = layout.axis(INPUT_LEVEL)

    def real_voxels(context: StageContext) -> dict[str, torch.Tensor]:
        rows = int(context[count]) if count else None
        return {names[0]: context[inputs[0]][:rows], names[1]: context[inputs[1]][:rows].int()}

    return [
        TorchStage(f"{layout.name}_voxels", real_voxels),
        GraphStage(
            layout.name,
            module,
            inputs=names,
            outputs=outputs,
            onnx_dynamic_axes={each: {0: axis} for each in names},
            capacities={axis: Capacity(layout.limits[INPUT_LEVEL], count)},
            torch_fallback_backends=(Backend.ONNX,),
            onnx_transforms=(fold_bias_and_relu,) if fuse_bias else (),
            half_operators=(GEMM,),
            **fields,
        ),
    ]
