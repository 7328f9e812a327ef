"""The config checks that must wait until a model's stages are known."""

from stagecast.errors import ConfigError, choices
from stagecast.model.config import DEFAULT, PRECISIONS, ModelConfig, StageOptions
from stagecast.model.project import config_file
from stagecast.runtime.records import GraphPlan, Plan


def check_against_plan(model: str, config: ModelConfig, plan: Plan) -> None:
    """Raises ConfigError for the first key that names no stage, output or gate of the model, or does not fit it."""

    def error(problem: str) -> ConfigError:
        return ConfigError(f"{config_file(model)}: {problem}")

    for name, options in config.stages.items():
        if name not in plan.graphs:
            raise error(f"stages.{name}: the model has no such GraphStage. {choices(name, plan.graphs)}")
        if options.accelerated and not plan.graphs[name].has_accelerated:
            raise error(f"stages.{name}.accelerated: the stage offers no accelerated module.")
        try:
            plan.graphs[name].profile(options.input_shapes)
            _check_interface(plan.graphs[name], options)
        except ConfigError as problem:
            raise error(f"stages.{name}.{problem}") from None

    outputs = {*plan.predictions, *(output for graph in plan.graphs.values() for output in graph.outputs)}
    for name in plan.caveats:
        if name not in outputs:
            raise error(f"the model has a caveat for '{name}', which is not an output. {choices(name, outputs)}")
    for precision, row in config.verification.tolerance.items():
        for name in row:
            if name not in outputs and name != DEFAULT:
                # Directly below `tolerance`, the key may be a misspelt precision as well.
                valid = {*outputs, *PRECISIONS} if precision == DEFAULT else outputs
                path = name if precision == DEFAULT else f"{precision}.{name}"
                raise error(f"verification.tolerance.{path}: unknown key. {choices(name, valid)}")
    for key in ("agreement", "quantized_agreement"):
        for name in getattr(config.verification, key):
            if name not in plan.gates:
                raise error(f"verification.{key}.{name}: unknown key. {choices(name, plan.gates)}")


def _check_interface(graph: GraphPlan, options: StageOptions) -> None:
    """Config may not change the inputs and outputs of a graph that another program loads."""
    if not graph.loaded_by:
        return
    changed = [key for key in ("half_borders", "channels_last", "dynamic_axes") if getattr(options, key)]
    if graph.profile(options.input_shapes) != graph.profile({}):
        changed.append("input_shapes")
    if changed:
        raise ConfigError(
            f"{changed[0]}: {graph.loaded_by} loads this graph, and needs the types and shapes that the model "
            "declares. Remove this key; the model's arguments set its capacities."
        )
