"""Load the model once, run it on the frames, and write down all that later steps need to know."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import safetensors.torch
import torch

from stagecast.errors import DataError
from stagecast.hashing import file_hash, files_hash
from stagecast.model import import_paths
from stagecast.model.building import build_model, class_names, load_checkpoint
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import Checkpoint, Data, Factory, StageOptions
from stagecast.model.declaration import declared_stages, infer_stage, with_options
from stagecast.model.dependencies import Watcher
from stagecast.model.samples import model_inputs, save_sample
from stagecast.model.split import split_frames
from stagecast.model.stages import BoxSelection, GraphStage, graph_stages, validate_stages
from stagecast.runtime.backends.runner import Tensors
from stagecast.runtime.paths import frame_files
from stagecast.runtime.recorder import Recorder, fit_batchnorm_statistics
from stagecast.runtime.records import GraphPlan, Plan
from stagecast.verify.pipeline_checks import named
from stagecast.workflow.job import PROJECT, Job
from stagecast.workflow.receipts import withdraw_proof

PARTS, QUANTIZE = ("calibrate", "verify"), "quantize"
# Each stage is checked on this many of the verification frames; the whole pipeline, on all of them.
STAGE_FRAMES = 4


def plan(job: Job) -> None:
    withdraw_proof(job.model)
    checkpoint, data = Checkpoint(**job.settings["checkpoint"]), Data(**job.settings["data"])
    watcher = Watcher(PROJECT)
    with watcher.watching("code"):
        model = build_model(Factory(**job.settings["model"]), PROJECT, seed=checkpoint.seed or 0)
    trained = load_checkpoint(model, checkpoint, PROJECT, partial(watcher.watching, "code"))
    with watcher.watching("data"):
        split = split_frames(data, PROJECT, job.settings["quantization_frames"])
        for part in (QUANTIZE, *PARTS):
            for number, sample in enumerate(getattr(split, part)):
                save_sample(job.paths.recorded(part) / f"{number:05}.safetensors", sample)
    entries = list(model_inputs(sample))
    # Listed here, or the folders would count among what the model's code reads.
    files = {part: frame_files(job.paths.recorded(part)) for part in (QUANTIZE, *PARTS)}

    def samples(*parts: str) -> Iterator[Tensors]:
        """Read back one at a time, so that memory does not grow with their number."""
        for path in (path for part in parts for path in files[part]):
            tensors = safetensors.torch.load_file(path)
            yield {name: tensors[name] for name in entries if name in tensors} | tensors

    with watcher.watching("code"):
        # One such frame is a fair test; nothing but such frames would verify nothing.
        objection_to = getattr(model, "objection_to", lambda _: None)
        if all(map(objection_to, samples(*PARTS))):
            raise DataError(f"data: in every frame, {objection_to(next(samples(*PARTS)))}")
        if checkpoint.path is None:
            fit_batchnorm_statistics(model, samples("calibrate"))
        declared = declared_stages(model) or [infer_stage(model, samples(*PARTS))]
        options = {name: StageOptions(**given) for name, given in job.settings["stages"].items()}
        stages = validate_stages(with_options(declared, options), next(samples("calibrate")))
    save_tensors(job.paths.weights, model.state_dict())

    # The shapes of the frames for 8 bits are not kept, so that adding a precision changes no profile.
    recorder = Recorder(model, stages, job.model)
    for part, recording in ((QUANTIZE, Recorder(model, stages, job.model)), *((part, recorder) for part in PARTS)):
        for number, sample in enumerate(samples(part)):
            with watcher.watching("code"):
                inputs = recording.record(sample)
            for stage, tensors in inputs.items() if part != "verify" or number < STAGE_FRAMES else ():
                save_tensors(job.paths.recorded(part, stage) / f"{number:05}.safetensors", tensors)

    with watcher.watching("metric"):
        if job.settings["metric"]:
            import_paths.resolve(job.settings["metric"]["target"], PROJECT)
    job.dependencies = code, data_read, metric_code = [
        watcher.dependencies(group) for group in ("code", "data", "metric")
    ]

    notes = []
    if checkpoint.path is None:
        notes.append(f"the weights are seeded (seed {checkpoint.seed}), not trained: the predictions mean nothing")
    if split.reused:
        notes.append("too few frames to keep apart: the frames that calibrate also verify")
    graphs = graph_stages(stages)
    described = {graph.name: _describe(job, graph, recorder, _weights_of(graph, graphs, model)) for graph in graphs}
    if trained:
        notes.append("the checkpoint was trained for INT8, and brings its own placement and ranges")
        for name, graph_plan in described.items():
            graph_plan.trained_ranges = trained.get(name, {})
    Plan(
        stages=[stage.name for stage in stages],
        graphs=described,
        predictions=list(named(recorder.predictions)),
        caveats=dict(getattr(model, "caveats", {})),
        box_selection=getattr(model, "box_selection", BoxSelection()),
        classes=class_names(model),
        weights=file_hash(job.paths.weights),
        samples=files_hash(job.paths.recorded("verify").iterdir()),
        frames={part: getattr(split, part).indices for part in PARTS},
        notes=notes,
        reuses_frames=split.reused,
        quantization_frames=split.quantize.indices,
        quantization_inputs={
            graph.name: files_hash(frame_files(job.paths.recorded(QUANTIZE, graph.name))) for graph in graphs
        },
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
