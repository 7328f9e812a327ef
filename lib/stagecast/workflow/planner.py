"""Load the model once, run it on the frames, and write down all that later steps need to know."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stagecast.errors import DataError
from stagecast.hashing import file_hash
from stagecast.model import import_paths
from stagecast.model.building import build_model, class_names, has_forward, load_checkpoint
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import Factory
from stagecast.model.declaration import declared_stages, infer_stage, with_options
from stagecast.model.frames import notes_of
from stagecast.model.samples import model_inputs, save_sample
from stagecast.model.split import Split, split_frames
from stagecast.model.stages import GraphStage, Stage, graph_stages, validate_stages
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.runner import Tensors
from stagecast.runtime.recorder import Recorder, fit_batchnorm_statistics
from stagecast.runtime.records import GraphPlan, Plan, Record
from stagecast.verify.limits import GENERAL_GATES
from stagecast.verify.reference import forward_predictor, named
from stagecast.verify.task import build_task, recognized_task, shipped_gates
from stagecast.workflow.fingerprints import Program, tensors_of, values_hash, weights_hash
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import FrameList, PlannedModel, PlannedModule
from stagecast.workflow.settings import PlanSettings

CALIBRATE, VERIFY, QUANTIZE = "calibrate", "verify", "quantize"
PARTS = (CALIBRATE, VERIFY, QUANTIZE)
# Each stage is checked on this many of the verification frames; the whole pipeline, on all of them.
STAGE_FRAMES = 4


class Planner:
    def __init__(self, job: Job, settings: PlanSettings) -> None:
        self._job, self._settings, self._work = job, settings, Work(job.model)
        self._watching = job.watcher.watching
        self._files: dict[tuple[str, str | None], list[Path]] = {}
        self._entries: list[str] = []

    def plan(self) -> Plan:
        job, checkpoint = self._job, self._settings.checkpoint
        with self._watching("code"):
            model = build_model(self._settings.model, PROJECT, seed=checkpoint.seed or 0)
        with self._watching("checkpoint"):
            trained = load_checkpoint(model, checkpoint, PROJECT, partial(self._watching, "converter"))
        split = self._record_samples(class_names(model))
        with self._watching("code"):
            stages = self._find_stages(model)
        save_tensors(self._work.weights, model.state_dict())
        job.written.append(self._work.weights)

        recorder, graphs = self._record_inputs(model, stages, split), graph_stages(stages)
        declarations = {graph.name: _declare(graph, recorder, len(split.calibrate)) for graph in graphs}
        for name, declaration in declarations.items() if trained else ():
            declaration.trained_ranges = trained.get(name, {})
        predictions = named(recorder.predictions)
        with self._watching("code"):
            traces = {graph.name: self._trace(graph, declarations[graph.name]) for graph in graphs}
            computed = self._compute(model, predictions)
        task, gates = self._choose_task(model, predictions)

        self._include_named_modules(model)
        code, data, read, *_ = map(job.depend_on, ("code", "data", "checkpoint", "converter", "task"))
        for graph in graphs:
            program, outputs = traces[graph.name]
            module = PlannedModule(
                factory=self._settings.model,
                code=code.content(),
                weights=weights_hash(graph, graphs, model),
                program=program,
                computed=outputs,
            )
            self._write(module, self._work.module(graph.name))
            self._write(declarations[graph.name], self._work.declaration(graph.name))
        whole = PlannedModel(
            factory=self._settings.model,
            stage_options=self._settings.stages,
            task=task,
            predictions=list(predictions),
            code=code.content(),
            weights=file_hash(self._work.weights),
            computed=computed,
        )
        self._write(whole, self._work.whole_model)
        return Plan(
            stages=[stage.name for stage in stages],
            graphs=declarations,
            predictions=list(predictions),
            caveats=dict(getattr(model, "caveats", {})),
            task=task,
            gates=gates,
            frames={part: getattr(split, part).indices for part in (CALIBRATE, VERIFY)},
            notes=self._notes(split, is_trained_for_int8=bool(trained)),
            quantization_frames=split.quantize.indices,
            is_converted=bool(checkpoint.convert or checkpoint.rename),
            bundle_files=getattr(model, "bundle_files", dict)(),
            code=code.model_copy(update={"indirect_packages": {}, "unwatched": []}),
            data=data.content(),
            checkpoint=read.content(),
        )

    def _record_samples(self, classes: Sequence[str]) -> Split:
        with self._watching("data"):
            split = split_frames(self._settings.data, PROJECT, self._settings.quantization_frames, classes)
            for part in PARTS:
                files = self._files[part, None] = []
                for number, sample in enumerate(getattr(split, part)):
                    files += save_sample(self._frame(part, None, number), sample)
                    self._entries = list(model_inputs(sample))
                self._list_frames(part, None, split)
        return split

    def _samples(self, *parts: str) -> Iterator[Tensors]:
        """Read back one at a time, so that memory does not grow with their number."""
        for path in (path for part in parts for path in self._files[part, None] if path.suffix == ".safetensors"):
            tensors = safetensors.torch.load_file(path)
            yield {name: tensors[name] for name in self._entries if name in tensors} | tensors

    def _find_stages(self, model: torch.nn.Module) -> tuple[Stage, ...]:
        # One such frame is a fair test; nothing but such frames would verify nothing.
        objection_to = getattr(model, "objection_to", lambda _: None)
        if all(map(objection_to, self._samples(CALIBRATE, VERIFY))):
            raise DataError(f"data: in every frame, {objection_to(next(self._samples(CALIBRATE)))}")
        if self._settings.checkpoint.path is None:
            fit_batchnorm_statistics(model, self._samples(CALIBRATE))
        declared = declared_stages(model) or [infer_stage(model, self._samples(CALIBRATE, VERIFY))]
        return validate_stages(with_options(declared, self._settings.stages), next(self._samples(CALIBRATE)))

    def _record_inputs(self, model: torch.nn.Module, stages: Sequence[Stage], split: Split) -> Recorder:
        recorder = Recorder(model, stages, self._job.model)
        for part in PARTS:
            # The shapes of the frames for 8 bits are not kept, so that adding a precision changes no profile.
            recording = Recorder(model, stages, self._job.model) if part == QUANTIZE else recorder
            self._files |= {(part, graph.name): [] for graph in graph_stages(stages)}
            for number, sample in enumerate(self._samples(part)):
                with self._watching("code"):
                    inputs = recording.record(sample)
                for stage, tensors in inputs.items() if part != VERIFY or number < STAGE_FRAMES else ():
                    save_tensors(path := self._frame(part, stage, number), tensors)
                    self._files[part, stage].append(path)
            for graph in graph_stages(stages):
                self._list_frames(part, graph.name, split)
        return recorder

    def _trace(self, graph: GraphStage, declaration: GraphPlan) -> tuple[str, str]:
        """Hashes of the operators that the module runs on its example, and of what it gives."""
        inputs = safetensors.torch.load_file(self._files[CALIBRATE, graph.name][declaration.example])
        runner = TorchRunner(graph, "cpu")
        torch.manual_seed(0)
        with Program([*inputs.values(), *tensors_of(graph.module).values()]) as program:
            outputs = runner(inputs)
        return program.digest(), values_hash(outputs)

    def _compute(self, model: torch.nn.Module, predictions: dict[str, Any]) -> str:
        """A hash of what the stages and `forward` give for one frame."""
        results = [predictions]
        if has_forward(model):
            forward = forward_predictor(model, torch.device("cpu"), list(predictions))
            results.append(forward(next(self._samples(CALIBRATE))))
        return values_hash(results)

    def _choose_task(self, model: torch.nn.Module, predictions: dict[str, Any]) -> tuple[Factory, list[str]]:
        """The task, and the names of the gates that config may set."""
        with self._watching("task"):
            factory = self._settings.task or recognized_task(next(self._samples(CALIBRATE)), predictions, PROJECT)
            gates = [*GENERAL_GATES, *shipped_gates(PROJECT), *build_task(factory, model, PROJECT).gates]
            if self._settings.metric:
                import_paths.resolve(self._settings.metric.target, PROJECT)
        return Factory(**factory.model_dump()), sorted({gate.name for gate in gates})

    def _include_named_modules(self, model: torch.nn.Module) -> None:
        include = self._job.watcher.include_modules
        include("code", [self._settings.model.module, *(type(each).__module__ for each in model.modules())])
        include("data", self._settings.data.modules())

    def _notes(self, split: Split, is_trained_for_int8: bool) -> list[str]:
        notes, checkpoint = [], self._settings.checkpoint
        if checkpoint.path is None:
            notes.append(f"the weights are seeded (seed {checkpoint.seed}), not trained: the predictions mean nothing")
        if split.reused:
            notes.append("too few frames to keep apart: the frames that calibrate also verify")
        if is_trained_for_int8:
            notes.append("the checkpoint was trained for INT8, and brings its own placement and ranges")
        if left_out := getattr(split.verify.source, "left_out", None):
            notes.append(f"the model's classes lack {', '.join(left_out)}, so such labels are not scored")
        return notes + notes_of(split.verify.source)

    def _frame(self, part: str, stage: str | None, number: int) -> Path:
        return self._work.frames(part, stage).with_name(f"{number:05}.safetensors")

    def _list_frames(self, part: str, stage: str | None, split: Split) -> None:
        files = self._files[part, stage]
        self._job.written += files
        hashes = {path.name: file_hash(path) for path in files}
        frames = FrameList(files=hashes, places=getattr(split, part).indices, also_verify=split.reused)
        self._write(frames, self._work.frames(part, stage))

    def _write(self, record: Record, path: Path) -> None:
        record.write(path)
        self._job.written.append(path)


def _declare(graph: GraphStage, recorder: Recorder, calibration_frames: int) -> GraphPlan:
    shapes = recorder.shapes[graph.name]
    # The largest frame is traced: an exporter takes a size of 0 or 1 for a constant.
    example = max(range(calibration_frames), key=lambda number: sum(map(sum, shapes[number].values())))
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
    )
