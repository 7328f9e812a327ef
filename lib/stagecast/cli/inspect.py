"""`stagecast inspect` and `stagecast placement`: what a deploy would do, before it builds anything."""

from collections.abc import Iterator, Sequence

from tabulate import tabulate

from stagecast.cli.workflow import current_plan
from stagecast.runtime.records import quantized_share
from stagecast.workflow.paths import Work
from stagecast.workflow.settings import PrecisionSettings


def inspect(model: str) -> Iterator[str]:
    plan, configured = current_plan(model)
    config = configured.config
    if plan.glue:
        yield f"{model}: forward() calls the graphs {', '.join(plan.graphs)}"
        yield from plan.glue
    else:
        stages = [name if name in plan.graphs else f"({name})" for name in plan.stages]
        yield f"{model}: {' -> '.join(stages)}"
        yield "Stages in brackets are glue in PyTorch."
    yield f"Predictions: {', '.join(plan.predictions)}"
    for name, graph in plan.graphs.items():
        profile = graph.profile(config.stage(name).input_shapes)
        rows = []
        for tensor, shape in graph.inputs.items():
            row = [tensor, graph.input_types[tensor].removeprefix("torch."), _shape(shape)]
            if limits := profile.get(tensor):
                row += [_shape(limits.min), _shape(limits.opt), _shape(limits.max)]
            rows.append(row)
        precisions = dict.fromkeys(config.stage_precision(name, each) for each in config.precisions)
        accelerated = "; its accelerated module runs on a GPU" if config.stage(name).accelerated else ""
        yield f"\n{name}: {', '.join(precisions)}{accelerated}"
        yield tabulate(rows, ["input", "type", "shape", "min", "opt", "max"], disable_numparse=True)
        yield f"outputs: {', '.join(graph.outputs)}"
        yield from (f"capacity of {axis}: {each.limit:,}" for axis, each in graph.capacities.items())


def placement(model: str, precision: str) -> Iterator[str]:
    from stagecast.workflow.shipping import GraphShipper

    plan, configured = current_plan(model, with_exports=True)
    work = Work(model)
    for stage, declaration in plan.graphs.items():
        settings = PrecisionSettings.of(configured, precision, stage)
        frames = [work.frames(part, stage) for part in ("calibrate", "quantize")]
        shipper = GraphShipper(model, work.exported(stage), declaration, frames, settings)
        layers = shipper.placement(shipper.forced(settings.name))
        if not layers:
            why = "it has no layer to quantize" if settings.quantization else f"it runs in {settings.name}"
            yield f"{stage}: {why}\n"
            continue
        rows = [[each.precision, f"{each.multiplications / 1e6:,.1f}", each.name, each.reason] for each in layers]
        yield f"{stage}: {quantized_share(layers):.1%} of the multiplications are quantized"
        yield tabulate(rows, ["precision", "millions", "layer", "why not"], maxcolwidths=[None, None, 70]) + "\n"


def _shape(sizes: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
