"""Load the model once, run it on the frames, and write down all that later steps need to know."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from stagecast.artifacts.dependencies import Watcher
from stagecast.artifacts.hashing import file_hash, files_hash
from stagecast.artifacts.paths import frame_files
from stagecast.artifacts.receipts import withdraw_proof
from stagecast.backends.runner import Tensors
from stagecast.config.schema import Checkpoint, Data, Factory, StageOptions
from stagecast.errors import DataError
from stagecast.loading import targets
from stagecast.loading.checkpoints import load_strictly, read_checkpoint, save_tensors
from stagecast.loading.declaration import declared_stages, infer_stage, with_options
from stagecast.loading.frames import model_inputs, save_sample, split_frames
from stagecast.loading.model import build_model
from stagecast.pipeline.recorder import Recorder, fit_batchnorm_statistics
from stagecast.records import GraphPlan, Plan
from stagecast.stages import BoxSelection, GraphStage, graph_stages, validate_stages
from stagecast.steps.job import PROJECT, Job
from stagecast.verify.pipeline_checks import named

PARTS = ("calibrate", "verify")
# Each stage is checked on this many of the verification frames; the whole pipeline, on all of them.
STAGE_FRAMES = 4


def plan(job: Job) -> None:
    withdraw_proof(job.model)
    checkpoint, data = Checkpoint(**job.settings["checkpoint"]), Data(**job.settings["data"])
    watcher = Watcher(PROJECT)
    with watcher.watching("code"):
        model = build_model(Factory(**job.settings["model"]), PROJECT, seed=checkpoint.seed or 0)
    if checkpoint.path:
        path = Path(checkpoint.path).expanduser()
        weights = read_checkpoint(path, checkpoint.key, checkpoint.rename)
        # A kind of layer may know other layouts of its own weights.
        converters = {each.checkpoint_converter for each in model.modules() if hasattr(each, "checkpoint_converter")}
        with watcher.watching("code"):
            for converter in [checkpoint.convert] if checkpoint.convert else sorted(map(str, converters)):
                weights = targets.resolve(converter, PROJECT)(weights, model)
        load_strictly(model, weights, path)
    with watcher.watching("data"):
        split = split_frames(data, PROJECT)
        frames = {part: list(getattr(split, part)) for part in PARTS}
    samples = {part: [model_inputs(sample) for sample in frames[part]] for part in PARTS}

    with watcher.watching("code"):
        # One such frame is a fair test; nothing but such frames would verify nothing.
        objections = [getattr(model, "objection_to", lambda _: None)(each) for part in PARTS for each in samples[part]]
        if all(objections):
            raise DataError(f"data: in every frame, {objections[0]}")
        if checkpoint.path is None:
            fit_batchnorm_statistics(model, samples["calibrate"])
        declared = declared_stages(model) or [infer_stage(model, [*samples["calibrate"], *samples["verify"]])]
        options = {name: StageOptions(**given) for name, given in job.settings["stages"].items()}
        stages = validate_stages(with_options(declared, options), samples["calibrate"][0])
    save_tensors(job.paths.weights, model.state_dict())

    recorder = Recorder(model, stages, job.model)
    for part in PARTS:
        for number, sample in enumerate(samples[part]):
            with watcher.watching("code"):
                inputs, predictions = recorder.record(sample)
            for stage, tensors in inputs.items() if part == "calibrate" or number < STAGE_FRAMES else ():
                save_tensors(job.paths.recorded(part, stage) / f"{number:05}.safetensors", tensors)
    for number, sample in enumerate(frames["verify"]):
        save_sample(job.paths.recorded("verify") / f"{number:05}.safetensors", sample)
    with watcher.watching("metric"):
        if job.settings["metric"]:
            targets.resolve(job.settings["metric"]["target"], PROJECT)
    job.dependencies = code, data_read, metric_code = [
        watcher.dependencies(group) for group in ("code", "data", "metric")
    ]

    notes = []
    if checkpoint.path is None:
        notes.append(f"the weights are seeded (seed {checkpoint.seed}), not trained: the predictions mean nothing")
    if split.reused:
        notes.append("too few frames to keep apart: the frames that calibrate also verify")
    graphs = graph_stages(stages)
    Plan(
        stages=[stage.name for stage in stages],
        graphs={graph.name: _describe(job, graph, recorder, _weights_of(graph, graphs, model)) for graph in graphs},
        predictions=list(named(predictions)),
        caveats=dict(getattr(model, "caveats", {})),
        box_selection=getattr(model, "box_selection", BoxSelection()),
        weights=file_hash(job.paths.weights),
        samples=files_hash(job.paths.recorded("verify").iterdir()),
        frames={part: getattr(split, part).indices for part in PARTS},
        notes=notes,
        is_converted=bool(checkpoint.convert or checkpoint.rename),
        bundle_files=getattr(model, "bundle_files", dict)(),
        code=code,
        data=data_read,
        metric_code=[data_read, metric_code] if job.settings["metric"] else [],
    ).write(job.paths.plan)


def _describe(job: Job, graph: GraphStage, recorder: Recorder, weights: Tensors) -> GraphPlan:
    calibration, verification = (frame_files(job.paths.recorded(part, graph.name)) for part in PARTS)
    shapes = recorder.shapes[graph.name]
    # The largest frame is traced: an exporter takes a size of 0 or 1 for a constant.
    example = max(range(len(calibration)), key=lambda number: sum(map(sum, shapes[number].values())))
    return GraphPlan(
        inputs=recorder.declared_shapes(graph),
        outputs=list(graph.outputs),
        output_fields=dict(graph.output_fields),
        dynamic_axes={name: dict(axes) for name, axes in graph.onnx_dynamic_axes.items()},
        capacities=dict(graph.capacities),
        caveats=dict(graph.caveats),
        fallback_backends=[str(backend) for backend in graph.torch_fallback_backends],
        half_borders=list(graph.half_borders),
        channels_last=list(graph.channels_last),
        half_operators=list(graph.half_operators),
        unordered_by=graph.unordered_by,
        has_accelerated=graph.accelerated is not None,
        shapes_seen=shapes,
        example=example,
        input_types=recorder.types[graph.name],
        weights=_tensors_hash(weights),
        calibration_frames=files_hash(calibration),
        verification_frames=files_hash(verification),
    )


def _weights_of(graph: GraphStage, graphs: Sequence[GraphStage], model: torch.nn.Module) -> Tensors:
    """The graph's own tensors, and those of no graph, which its module may have reached by a closure."""

    def tensors(module: torch.nn.Module) -> Tensors:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    owned = {id(tensor) for each in graphs for tensor in tensors(each.module).values()}
    unowned = {f"model {name}": tensor for name, tensor in tensors(model).items() if id(tensor) not in owned}
    return tensors(graph.module) | unowned


def _tensors_hash(tensors: Mapping[str, torch.Tensor]) -> str:
    content = hashlib.sha256()
    for name, tensor in tensors.items():
        content.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        content.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()
