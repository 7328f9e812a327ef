"""Load the model once, run it on the frames, and write down all that later steps need to know."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stagecast.errors import ConfigError, DataError
from stagecast.hashing import file_hash
from stagecast.model import import_paths
from stagecast.model.building import build_model, load_checkpoint
from stagecast.model.checkpoints import save_tensors
from stagecast.model.config import WHOLE_MODEL_PATH, Factory
from stagecast.model.declaration import declared_stages
from stagecast.model.finding import Finder
from stagecast.model.found import WHOLE_MODEL
from stagecast.model.frames import notes_of
from stagecast.model.split import split_frames
from stagecast.model.stages import class_names
from stagecast.model.state import Snapshot
from stagecast.model.survey import Survey
from stagecast.runtime.carried import CARRIED
from stagecast.runtime.pipeline import ASSEMBLY
from stagecast.runtime.recorder import fit_batchnorm_statistics
from stagecast.runtime.records import GraphPlan, Plan
from stagecast.verify.limits import GENERAL_GATES
from stagecast.verify.pairing import require_comparable
from stagecast.verify.task import build_task, recognized_task, shipped_gates
from stagecast.workflow.forward_lines import forward_lines
from stagecast.workflow.job import Job
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.planned import PlannedModel
from stagecast.workflow.recording import CALIBRATE, VERIFY, Recording
from stagecast.workflow.settings import PlanSettings
from stagecast.workflow.stage_planner import PlannedStages, StagePlanner


class Planner:
    """The work of the step `plan`. Making one builds the model and saves the samples, and `plan` does the rest."""

    def __init__(self, job: Job, settings: PlanSettings) -> None:
        self._job = job
        self._settings = settings
        self._work = Work(job.model)
        self._watching = job.watcher.watching
        self._is_sequence = settings.data.sequence
        with self._watching("code"):
            self._model = build_model(settings.model, PROJECT, seed=settings.checkpoint.seed or 0)
        with self._watching("checkpoint"):
            watching_converter = partial(self._watching, "converter")
            self._trained_ranges = load_checkpoint(self._model, settings.checkpoint, PROJECT, watching_converter)
        with self._watching("data"):
            split = split_frames(settings.data, PROJECT, settings.quantization_frames, class_names(self._model))
            self._recording = Recording(job, split, self._is_sequence)
        self._samples = self._recording.samples
        self._first_state = Snapshot(self._model) if self._is_sequence else None
        self._stage_planner = StagePlanner(
            job, settings, self._model, self._recording, self._trained_ranges, self._restart
        )

    def plan(self) -> Plan:
        job, model = self._job, self._model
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
        glue_notes: list[str] = []
        if declared:
            planned = self._stage_planner.plan(declared)
        else:
            planned, glue_notes = self._find_graphs()
        return self._describe(planned, glue_notes)

    def _describe(self, planned: PlannedStages, glue_notes: list[str]) -> Plan:
        """Write the whole model's file, and return the plan."""
        job, model = self._job, self._model
        task, gates = self._choose_task(planned.predictions)
        code = job.depend_on("code")
        data = job.depend_on("data")
        checkpoint = job.depend_on("checkpoint")
        job.depend_on("converter")
        job.depend_on("task")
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
        job.write(whole, self._work.whole_model)
        split = self._recording.split
        return Plan(
            stages=[stage.name for stage in planned.stages],
            graphs=planned.declarations,
            predictions=list(planned.predictions),
            caveats=self._caveats(),
            task=task,
            gates=gates,
            frames={CALIBRATE: split.calibrate.indices, VERIFY: split.verify.indices},
            notes=self._notes(),
            glue=glue_notes,
            quantization_frames=split.quantize.indices,
            is_converted=bool(self._settings.checkpoint.convert or self._settings.checkpoint.rename),
            bundle_files=getattr(model, "bundle_files", dict)(),
            bundle_tasks=getattr(model, "bundle_tasks", dict)(),
            code=code.model_copy(update={"indirect_packages": {}, "unwatched": []}),
            data=data.content(),
            checkpoint=checkpoint.content(),
            sources=forward_lines(model, planned.stages),
        )

    def _prepare_model(self) -> None:
        if hasattr(self._model, CARRIED) and not self._is_sequence:
            raise ConfigError(f"data.sequence: the model has {CARRIED}(), so set this to true.")
        # A model may object to a frame, such as one that is out of its range. A few such frames are a fair test,
        # but verification would show nothing if all were.
        objection_to = getattr(self._model, "objection_to", lambda _: None)
        if all(map(objection_to, self._samples(CALIBRATE, VERIFY))):
            raise DataError(f"data: in every frame, {objection_to(next(self._samples(CALIBRATE)))}")
        if self._settings.checkpoint.seed is not None:
            fit_batchnorm_statistics(self._model, self._samples(CALIBRATE))
            self._restart()

    def _restart(self) -> None:
        """Put a model that keeps state back to where it was before its first frame."""
        if self._first_state:
            self._first_state.restore()

    def _find_graphs(self) -> tuple[PlannedStages, list[str]]:
        """Try smaller graphs until all are accepted. Also returns notes on what stays in PyTorch.

        A graph that config names, or gives shapes for, is not tried: if it cannot be exported, the run fails.
        """
        from stagecast.workflow.graph_trials import GraphTrials  # a model that declares its stages needs no ONNX here

        settings, job = self._settings, self._job
        configured = settings.graphs or None
        if not configured and WHOLE_MODEL in settings.profiled:
            configured = [WHOLE_MODEL_PATH]
        finder = self._survey(configured)
        trials = GraphTrials(job, settings.onnx, self._caveats())
        written_before = len(job.written)
        abandoned: set[Path] = set()
        while True:
            stages = finder.stages()
            planned = self._stage_planner.plan(stages)
            if not settings.task:  # a task of the user's may know other objects
                require_comparable(planned.predictions)  # before minutes are spent on trials and engines
            tried = [] if configured else [stage for stage in stages if stage.name not in settings.profiled]
            reasons = trials.reasons_to_refuse([stage.name for stage in tried])
            if not any(reasons):
                break
            for stage, reason in zip(tried, reasons, strict=True):
                if reason:
                    finder.refuse(stage, reason)
            # The next round writes again the files of the graphs that remain.
            abandoned.update(job.written[written_before:])
            del job.written[written_before:]
        for path in abandoned - set(job.written):
            path.unlink()
        return planned, list(finder.notes())

    def _survey(self, configured: Sequence[str] | None) -> Finder:
        """Run the model on the frames, noting the calls among which graphs are chosen."""
        survey = Survey(self._model, self._is_sequence)
        parts = []
        for part in (CALIBRATE, VERIFY):
            first = len(survey.roots)
            with self._watching("code"):
                for sample in self._samples(part):
                    survey.run(sample)
            parts.append(range(first, len(survey.roots)))
        self._restart()
        return Finder(self._model, survey.roots, parts, configured)

    def _only_graph(self, planned: PlannedStages) -> GraphPlan | None:
        """The graph that is the whole pipeline, so that it runs without the model's code. None if there is none."""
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
        seed = self._settings.checkpoint.seed
        split = self._recording.split
        notes = []
        if seed is not None:
            notes.append(f"the weights are seeded (seed {seed}), not trained: the predictions mean nothing")
        if split.reused:
            notes.append("too few frames to keep apart: the frames that calibrate also verify")
        if self._trained_ranges:
            notes.append("the checkpoint was trained for INT8, and brings its own placement and ranges")
        if left_out := getattr(split.verify.source, "left_out", None):
            notes.append(f"the model's classes lack {', '.join(left_out)}, so such labels are not scored")
        return notes + notes_of(split.verify.source)
