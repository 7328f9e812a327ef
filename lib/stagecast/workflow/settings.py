"""Each step's settings: exactly the config, versions and outside files that its result depends on.

They are both Snakemake's rerun trigger and part of the store's key. A step sees no other config, so it
cannot depend on something that would not rerun it.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

from stagecast.hashing import file_hash
from stagecast.model.config import AUTO, QUANTIZED, ModelConfig
from stagecast.provenance import framework_hash, tool_versions
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.target import Target, resolve_target
from stagecast.runtime.backends.tensorrt_library import existing_plugin
from stagecast.runtime.paths import VariantPaths

Settings = dict[str, Any]
# The overrides that change a stage's declaration; the other options act on later steps.
_DECLARING = {"dynamic_axes", "half_borders", "channels_last"}


class StepSettings:
    """One method per step, named after it, which takes the step's wildcards."""

    def __init__(self, name: str, config: ModelConfig, bundle_partial: bool = False) -> None:
        self._bundle_partial = bundle_partial
        self._name, self.config = name, config
        self.target: Target = resolve_target(config.tensorrt)
        self._plugins = [existing_plugin(Path(path).expanduser()) for path in config.tensorrt.plugin_libraries]

    def of(self, step: str, wildcards: dict[str, str]) -> Settings:
        own = {name: value for name, value in wildcards.items() if name in ("precision", "stage")}
        return {"framework": framework_hash(), **getattr(self, step)(**own)}

    def plan(self) -> Settings:
        overrides = {
            name: each.model_dump(include=_DECLARING, exclude_defaults=True)
            for name, each in self.config.stages.items()
        }
        return {
            **self.config.model_dump(include={"model", "checkpoint", "data"}),
            "checkpoint_hash": self._checkpoint_hash,
            "metric": self.config.verification.metric,
            "quantization_frames": self.config.quantization_frames(),
            "stages": {name: given for name, given in overrides.items() if given},
            "tools": tool_versions(),
        }

    def export(self, stage: str) -> Settings:
        return {"model": self.config.model, "onnx": self.config.onnx, "tools": tool_versions()}

    def precision(self, precision: str, stage: str) -> Settings:
        name, options = self.config.stage_precision(stage, precision), self.config.stage(stage)
        settings = {
            "precision": name,
            "keep_fp32": options.keep_fp32 if name != "fp32" else [],
            "tools": tool_versions(),
        }
        if name in QUANTIZED:
            quantization = self.config.quantization.model_dump(exclude={"search_frames"})
            settings |= {"unquantized": options.unquantized, "quantization": quantization}
        return settings

    def search(self) -> Settings:
        stages = {name: self.precision(AUTO, name) | self.engine(AUTO, name) for name in ["", *self.config.stages]}
        return {
            **self.benchmark(AUTO),
            **self.config.model_dump(include={"model", "data", "verification", "quantization"}),
            "stages": stages,  # the nameless one stands for those that config does not mention
        }

    def engine(self, precision: str, stage: str) -> Settings:
        shapes = self.config.stage(stage).input_shapes
        return {
            **self._tensorrt,
            "workspace_size": int(self.config.tensorrt.workspace_size),
            "input_shapes": shapes,
        }

    def verify_stage(self, precision: str, stage: str) -> Settings:
        accelerated = self.config.stage(stage).accelerated
        is_timed = self.config.stage_precision(stage, precision) in ("int8", "fp8") and not self.target.is_portable
        return {
            **self.benchmark(precision),
            "scenarios": self.config.verification.scenarios,
            "model": self.config.model,
            "accelerated": accelerated,
            # An engine that config forces to 8 bits is timed beside the one in fp16.
            "in_fp16": self._in_fp16(stage) if is_timed else None,
        }

    def manifest(self, precision: str) -> Settings:
        config = self.config.model_dump(exclude={"precisions", "verification", "fit"})
        return {
            **self._tensorrt,
            "config": config,
            "checkpoint_hash": self._checkpoint_hash,
            "tools": tool_versions(),
        }

    def verify_pipeline(self, precision: str) -> Settings:
        saved = self.config.verification.saved_predictions
        return {
            **self.benchmark(precision),
            **self.config.verification.model_dump(include={"scenarios", "metric", "saved_predictions"}),
            "saved_hash": saved and file_hash(Path(saved).expanduser()),
        }

    def evaluate(self, precision: str) -> Settings:
        return {
            **self.benchmark(precision),
            "data": self.config.data,
            "metric": self.config.verification.metric,
            "quantization_frames": self.config.quantization_frames(),
        }

    def judge_evaluation(self, precision: str) -> Settings:
        return self.report(precision)

    def page(self) -> Settings:
        variants = [VariantPaths.of(self._name, each, self.target.name) for each in self.config.precisions]
        # The page shows these if they exist, but does not cause them to be made.
        optional = [file_hash(path) for each in variants for path in (each.benchmark, each.evaluation)]
        return {"target": self.target, "precisions": self.config.precisions, "timings and metrics": optional}

    def benchmark(self, precision: str) -> Settings:
        # A card that config names may be a cluster's, whose driver the submitting host cannot see.
        drivers = [] if self.config.tensorrt.gpu else [gpu.driver for gpu in visible_gpus()[:1]]
        return {
            **self._tensorrt,
            "cuda_graphs": self.config.tensorrt.cuda_graphs,
            "driver": drivers,
            "tools": tool_versions(),
        }

    def report(self, precision: str) -> Settings:
        return {"target": self.target, "verification": self.config.verification}

    def bundle(self, precision: str) -> Settings:
        return {"model": self.config.model, "bundle_partial": self._bundle_partial}

    def gate(self, precision: str) -> Settings:
        return {}

    def _in_fp16(self, stage: str) -> Settings:
        return {"keep_fp32": self.config.stage(stage).keep_fp32, **self.engine("fp16", stage)}

    @cached_property
    def _tensorrt(self) -> Settings:
        return {
            "target": self.target,
            "plugin_libraries": [str(path) for path in self._plugins],
            "plugin_hashes": [file_hash(path) for path in self._plugins],
        }

    @cached_property
    def _checkpoint_hash(self) -> str | None:
        path = self.config.checkpoint.path
        return file_hash(Path(path).expanduser()) if path and Path(path).expanduser().is_file() else None
