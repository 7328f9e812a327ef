"""Load the model once, run it on the frames, and write down all that later steps need to know."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from stagecast.errors import ConfigError, DataError
from stagecast.hashing import file_hash
from stagecast.model import import_paths
from stagecast.model.building import build_model, has_forward, load_checkpoint
from stagecast.model.chain import found_in
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import WHOLE_MODEL_PATH, Factory
from stagecast.model.declaration import declared_stages, with_options
from stagecast.model.finding import Finder
from stagecast.model.found import WHOLE_MODEL
from stagecast.model.frames import notes_of
from stagecast.model.split import split_frames
from stagecast.model.stages import GraphStage, Stage, class_names, graph_stages, validate_stages
from stagecast.model.state import Snapshot
from stagecast.model.survey import Survey
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.carried import CARRIED
from stagecast.runtime.pipeline import ASSEMBLY
from stagecast.runtime.recorder import Recorder, fit_batchnorm_statistics, size_of
from stagecast.runtime.records import GraphPlan, Plan, Record
from stagecast.verify.comparison import Frame, Reference
from stagecast.verify.edge_frames import at_other_sizes, refusal
from stagecast.verify.limits import GENERAL_GATES
from stagecast.verify.reference import forward_predictor, named
from stagecast.verify.task import build_task, recognized_task, shipped_gates
from stagecast.workflow.fingerprints import Program, tensors_of, values_hash, weights_hash
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import PlannedModel, PlannedModule, listed_frames
from stagecast.workflow.recording import CALIBRATE, VERIFY, Recording
from stagecast.workflow.settings import PlanSettings


class _Planned(NamedTuple):
    stages: Sequence[Stage]
    declarations: dict[str, GraphPlan]
    predictions: dict[str, Any]  # of one frame
    computed: str  # their hash


class Planner:
    """It starts by building the model and writing down the frames."""

    def __init__(self, job: Job, settings: PlanSettings) -> None:
        self._job, self._settings, self._work = job, settings, Work(job.model)
        self._watching, self._is_sequence = job.watcher.watching, settings.data.sequence
        with self._watching("code"):
            self._model = model = build_model(settings.model, PROJECT, seed=settings.checkpoint.seed or 0)
        with self._watching("checkpoint"):
            self._trained = load_checkpoint(model, settings.checkpoint, PROJECT, partial(self._watching, "converter"))
        with self._watching("data"):
            split = split_frames(settings.data, PROJECT, settings.quantization_frames, class_names(model))
            self._recording = Recording(job, split, self._is_sequence)
        self._samples = self._recording.samples
        self._at_start = Snapshot(model) if self._is_sequence else None

    def plan(self) -> Plan:
        job, model, split = self._job, self._model, self._recording.split
        job.watcher.include_modules("code", [self._settings.model.module])
        job.watcher.include_modules("code", [type(each).__module__ for each in model.modules()])
        job.watcher.include_modules("data", self._settings.data.modules())
        with self._watching("code"):
            self._prepare_model()
            declared = declared_stages(model)
        save_tensors(self._work.weights, model.state_dict())
        job.written.append(self._work.weights)
        if declared and self._settings.graphs:
            raise ConfigError("graphs: the model declares its graphs in build_stages(). Remove one of the two.")
        planned, notes = (self._plan_stages(declared), []) if declared else self._find_graphs()
        task, gates = self._choose_task(planned.predictions)

        code, data, read, *_ = map(job.depend_on, ("code", "data", "checkpoint", "converter", "task"))
        whole = PlannedModel(
            factory=self._settings.model,
            stage_options=self._settings.stages,
            task=task,
            predictions=list(planned.predictions),
            code=code.content(),
            weights=file_hash(self._work.weights),
            computed=planned.computed,
            found={name: graph.found for name, graph in planned.declarations.items() if graph.found},
            only_graph=self._only_graph(planned),
            is_sequence=self._is_sequence,
        )
        self._write(whole, self._work.whole_model)
        return Plan(
            stages=[stage.name for stage in planned.stages],
            graphs=planned.declarations,
            predictions=list(planned.predictions),
            caveats=self._caveats(),
            task=task,
            gates=gates,
            frames={part: getattr(split, part).indices for part in (CALIBRATE, VERIFY)},
            notes=self._notes(),
            glue=notes,
            quantization_frames=split.quantize.indices,
            is_converted=bool(self._settings.checkpoint.convert or self._settings.checkpoint.rename),
            bundle_files=getattr(model, "bundle_files", dict)(),
            bundle_tasks=getattr(model, "bundle_tasks", dict)(),
            code=code.model_copy(update={"indirect_packages": {}, "unwatched": []}),
            data=data.content(),
            checkpoint=read.content(),
        )

    def _prepare_model(self) -> None:
        if hasattr(self._model, CARRIED) and not self._is_sequence:
            raise ConfigError(f"data.sequence: the model has {CARRIED}(), so set this to true.")
        # One such frame is a fair test; nothing but such frames would verify nothing.
        objection_to = getattr(self._model, "objection_to", lambda _: None)
        if all(map(objection_to, self._samples(CALIBRATE, VERIFY))):
            raise DataError(f"data: in every frame, {objection_to(next(self._samples(CALIBRATE)))}")
        if self._settings.checkpoint.seed is not None:
            fit_batchnorm_statistics(self._model, self._samples(CALIBRATE))
            self._restart()

    def _restart(self) -> None:
        if self._at_start:
            self._at_start.restore()

    def _find_graphs(self) -> tuple[_Planned, list[str]]:
        """With notes on what stays in PyTorch. A graph that config chooses or shapes is not tried, but required."""
        from stagecast.workflow.graph_trials import GraphTrials  # a model that declares its stages needs no ONNX here

        settings, job = self._settings, self._job
        by_hand = settings.graphs or ([WHOLE_MODEL_PATH] if WHOLE_MODEL in settings.profiled else None)
        finder, trials = self._survey(by_hand), GraphTrials(job, settings.onnx, self._caveats())
        before, abandoned = len(job.written), set[Path]()
        while True:
            stages = finder.stages()
            planned = self._plan_stages(stages)
            tried = [] if by_hand else [stage for stage in stages if stage.name not in settings.profiled]
            refused = [(stage, reason) for stage in tried if (reason := trials.objection(stage.name))]
            if not refused:
                break
            for stage, reason in refused:
                finder.refuse(stage, reason)
            abandoned.update(job.written[before:])
            del job.written[before:]
        for path in abandoned - set(job.written):
            path.unlink()
        return planned, list(finder.notes())

    def _survey(self, by_hand: Sequence[str] | None) -> Finder:
        survey, parts = Survey(self._model, self._is_sequence), []
        for part in (CALIBRATE, VERIFY):
            first = len(survey.roots)
            with self._watching("code"):
                for sample in self._samples(part):
                    survey.run(sample)
            parts.append(range(first, len(survey.roots)))
        self._restart()
        return Finder(self._model, survey.roots, parts, by_hand)

    def _plan_stages(self, declared: Sequence[Stage]) -> _Planned:
        """Record what each graph is given, and write down its declaration and its module."""
        model, stages = self._model, validate_stages(with_options(declared, self._settings.stages))
        if not found_in(stages[0]):
            validate_stages(stages, [*next(self._samples(CALIBRATE)), *getattr(model, CARRIED, dict)()])
        recorder, graphs = self._recording.record_inputs(model, stages), graph_stages(stages)
        predictions = named(recorder.predictions)
        with self._watching("code"):
            declarations = {graph.name: self._declare(graph, recorder) for graph in graphs}
            traces = {graph.name: self._trace(graph, declarations[graph.name]) for graph in graphs}
            computed = self._compute(predictions)
        code = self._job.watcher.dependencies("code").content()
        for graph in graphs:
            program, outputs = traces[graph.name]
            # What a found graph reaches by a closure shows in its outputs.
            weights = values_hash(tensors_of(graph.module)) if found_in(graph) else weights_hash(graph, graphs, model)
            module = PlannedModule(
                factory=self._settings.model, code=code, weights=weights, program=program, computed=outputs
            )
            self._write(module, self._work.module(graph.name))
            self._write(declarations[graph.name], self._work.declaration(graph.name))
        return _Planned(stages, declarations, predictions, computed)

    def _declare(self, graph: GraphStage, recorder: Recorder) -> GraphPlan:
        # The largest frame is traced: an exporter takes a size of 0 or 1 for a constant.
        sizes = [size_of(safetensors.torch.load_file(file)) for file in self._calibration_files(graph)]
        declaration = GraphPlan(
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
            shapes_seen=recorder.shapes[graph.name],
            example=sizes.index(max(sizes)),
            input_types=recorder.types[graph.name],
            trained_ranges=self._trained.get(graph.name, {}) if self._trained else None,
            found=found_in(graph),
            loaded_by=graph.loaded_by,
        )
        if declaration.found and not declaration.found.is_whole_model:
            declaration.seen_ends = self._refused_ends(graph, declaration)
        return declaration

    def _refused_ends(self, graph: GraphStage, declaration: GraphPlan) -> list[str]:
        """Some sizes belong together, as a pyramid's do, and TensorRT builds no profile that breaks them."""
        example = Frame("", partial(safetensors.torch.load_file, self._calibration_files(graph)[declaration.example]))
        module = Reference(TorchRunner(graph, "cpu"), remember=False)
        ends = zip(("min", "max"), at_other_sizes(example, graph.inputs, declaration.profile({})), strict=False)
        return [end for end, frame in ends if refusal(module, frame)]

    def _calibration_files(self, graph: GraphStage) -> list[Path]:
        return listed_frames(self._work.frames(CALIBRATE, graph.name))

    def _trace(self, graph: GraphStage, declaration: GraphPlan) -> tuple[str, str]:
        """Hashes of the operators that the module runs on its example, and of what it gives."""
        inputs = safetensors.torch.load_file(self._calibration_files(graph)[declaration.example])
        runner = TorchRunner(graph, "cpu")
        torch.manual_seed(0)
        with Program([*inputs.values(), *tensors_of(graph.module).values()]) as program:
            outputs = runner(inputs)
        return program.digest(), values_hash(outputs)

    def _compute(self, predictions: dict[str, Any]) -> str:
        """A hash of what the stages and `forward` give for one frame."""
        results = [predictions]
        if has_forward(self._model):
            forward = forward_predictor(self._model, torch.device("cpu"), list(predictions))
            results.append(forward(next(self._samples(CALIBRATE))))
            self._restart()
        return values_hash(results)

    def _only_graph(self, planned: _Planned) -> GraphPlan | None:
        """The one graph that is the whole pipeline, if there is such."""
        graph, *_ = planned.declarations.values()
        has_glue = len(planned.stages) > 1 or (graph.found and not graph.found.is_whole_model)
        has_own_code = any(hasattr(self._model, name) for name in (ASSEMBLY, CARRIED, "input_padding"))
        return None if has_glue or has_own_code or graph.fallback_backends else graph

    def _choose_task(self, predictions: dict[str, Any]) -> tuple[Factory, list[str]]:
        """The task, and the names of the gates that config may set."""
        with self._watching("task"):
            factory = self._settings.task or recognized_task(next(self._samples(CALIBRATE)), predictions, PROJECT)
            gates = [*GENERAL_GATES, *shipped_gates(PROJECT), *build_task(factory, self._model, PROJECT).gates]
            if self._settings.metric:
                import_paths.resolve(self._settings.metric.target, PROJECT)
        return Factory(**factory.model_dump()), sorted({gate.name for gate in gates})

    def _caveats(self) -> dict[str, str]:
        return dict(getattr(self._model, "caveats", {}))

    def _notes(self) -> list[str]:
        notes, seed, split = [], self._settings.checkpoint.seed, self._recording.split
        if seed is not None:
            notes.append(f"the weights are seeded (seed {seed}), not trained: the predictions mean nothing")
        if split.reused:
            notes.append("too few frames to keep apart: the frames that calibrate also verify")
        if self._trained:
            notes.append("the checkpoint was trained for INT8, and brings its own placement and ranges")
        if left_out := getattr(split.verify.source, "left_out", None):
            notes.append(f"the model's classes lack {', '.join(left_out)}, so such labels are not scored")
        return notes + notes_of(split.verify.source)

    def _write(self, record: Record, path: Path) -> None:
        record.write(path)
        self._job.written.append(path)
