"""`stagecast inspect` and `stagecast placement`: what a deploy would do, before it builds anything."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from stagecast.cli.workflow import bring_up_to_date
from stagecast.hashing import canonical_json
from stagecast.model.project import read_model
from stagecast.runtime.paths import ModelPaths
from stagecast.runtime.records import Plan, quantized_share
from stagecast.workflow.settings import StepSettings
from stagecast.workflow.staleness import is_current
from stagecast.workflow.validation import check_against_plan


def _current_plan(model: str) -> tuple[Plan, StepSettings]:
    steps, path = StepSettings(model, read_model(Path(), model)), ModelPaths(model).plan
    if not is_current(model, "plan", steps):
        bring_up_to_date(model, path)
    check_against_plan(model, steps.config, plan := Plan.read(path))
    return plan, steps


def inspect(model: str) -> Iterator[str]:
    plan, steps = _current_plan(model)
    yield f"{model}: {' -> '.join(name if name in plan.graphs else f'({name})' for name in plan.stages)}"
    yield f"Stages in brackets are glue in PyTorch. Predictions: {', '.join(plan.predictions)}"
    for name, graph in plan.graphs.items():
        profile, rows = graph.profile(steps.config.stage(name).input_shapes), []
        for tensor, shape in graph.inputs.items():
            ends = profile[tensor].model_dump().values() if tensor in profile else ()
            rows.append([tensor, graph.input_types[tensor].removeprefix("torch."), *map(_shape, (shape, *ends))])
        precisions = dict.fromkeys(steps.config.stage_precision(name, each) for each in steps.config.precisions)
        accelerated = "; its accelerated module runs on a GPU" * steps.config.stage(name).accelerated
        yield f"\n{name}: {', '.join(precisions)}{accelerated}"
        yield tabulate(rows, ["input", "type", "shape", "min", "opt", "max"], disable_numparse=True)
        yield f"outputs: {', '.join(graph.outputs)}"
        yield from (f"capacity of {axis}: {each.limit:,}" for axis, each in graph.capacities.items())


def placement(model: str, precision: str) -> Iterator[str]:
    from stagecast.workflow.steps.shipping import GraphShipper

    plan, steps = _current_plan(model)
    if not all(is_current(model, f"export-{stage}", steps) for stage in plan.graphs):
        bring_up_to_date(model, *map(ModelPaths(model).exported, plan.graphs))
    for stage in plan.graphs:
        settings = json.loads(canonical_json(steps.precision(precision, stage)))
        shipper = GraphShipper(model, plan, stage, settings)
        if not (layers := shipper.placement(shipper.forced(settings["precision"]))):
            why = "it has no layer to quantize" if "quantization" in settings else f"it runs in {settings['precision']}"
            yield f"{stage}: {why}\n"
            continue
        rows = [[each.precision, f"{each.multiplications / 1e6:,.1f}", each.name, each.reason] for each in layers]
        yield f"{stage}: {quantized_share(layers):.1%} of the multiplications are quantized"
        yield tabulate(rows, ["precision", "millions", "layer", "why not"], maxcolwidths=[None, None, 70]) + "\n"


def _shape(sizes: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
