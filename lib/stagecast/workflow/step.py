"""A step is declared once: its settings, its named inputs and outputs, and `run`.

Its key in the store, its record and `status` all follow from that. docs/architecture.md shows how to add one.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from stagecast.hashing import file_hash
from stagecast.model.config import ModelConfig, ProjectConfig
from stagecast.provenance import framework_hash, tool_versions
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.target import Target, resolve_target
from stagecast.runtime.backends.tensorrt_library import existing_plugin
from stagecast.runtime.paths import VariantPaths

if TYPE_CHECKING:
    from stagecast.workflow.job import Job

Wildcards = Mapping[str, str]


class Step(BaseModel):
    """A kind of work. Its fields are its settings: all of config, and of the machine, that its result depends on.

    Attributes:
        Inputs: A NamedTuple of paths and lists of paths, with the names that the rule gives them.
        Outputs: The same for the rule's outputs.
        is_stored: Whether results are kept in the store. The outputs must then lie in one folder, and whatever the
            step writes beside them is kept too.
        framework: A hash of stagecast's own code. It and `tools` are settings of every step.
        tools: The versions of the libraries that do the work.
    """

    model_config = ConfigDict(defer_build=True, frozen=True)

    Inputs: ClassVar[Any]
    Outputs: ClassVar[Any]
    is_stored: ClassVar[bool] = True

    framework: str = Field(default_factory=framework_hash)
    tools: dict[str, str] = Field(default_factory=tool_versions)

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        """The settings of one job. Snakemake calls this while it plans the run, so it must be quick.

        Args:
            model: The job's model, with its config.
            wildcards: The rule's: `model`, and any of `precision`, `target`, `stage` and `shard`.
        """
        return cls()

    def run(self, job: Job, inputs: Any, outputs: Any) -> None:
        """Do the work. Import heavy libraries here, since the Snakefile imports every step.

        Args:
            job: Gives the wildcards, the store, a GPU and the watcher.
            inputs: An `Inputs`. Read no other file.
            outputs: An `Outputs`. Write to exactly these paths: for a stored step they lie in the store.

        Raises:
            StagecastError: Its message is shown as it is. Any other error is shown with its type and its line.
        """
        raise NotImplementedError


def step_type(name: str) -> type[Step]:
    """The rule `verify_stage` runs the class `VerifyStage` of `steps/verify_stage.py`."""
    module = importlib.import_module(f"stagecast.workflow.steps.{name}")
    return getattr(module, name.title().replace("_", ""))


class Builder(BaseModel):
    """What builds and loads engines."""

    target: Target
    plugin_libraries: list[Path]
    plugin_hashes: list[str]


class Machine(Builder):
    """What runs them."""

    cuda_graphs: bool
    driver: int | None


@dataclass(frozen=True)
class ConfiguredModel:
    """A selected model, from which each step takes its settings.

    Attributes:
        name: The name of its folder in `results/`.
        config: Its own config.
        project: The settings of the whole project.
    """

    name: str
    config: ModelConfig
    project: ProjectConfig

    @cached_property
    def builder(self) -> Builder:
        plugins = [existing_plugin(Path(path).expanduser()) for path in self.config.tensorrt.plugin_libraries]
        hashes = [file_hash(path) for path in plugins]
        return Builder(target=resolve_target(self.config.tensorrt), plugin_libraries=plugins, plugin_hashes=hashes)

    @cached_property
    def machine(self) -> Machine:
        # A card that config names may be a cluster's, whose driver the submitting host cannot see.
        gpus = () if self.config.tensorrt.gpu else visible_gpus()
        driver = gpus[0].driver if gpus else None
        return Machine(**dict(self.builder), cuda_graphs=self.config.tensorrt.cuda_graphs, driver=driver)

    @property
    def target(self) -> Target:
        return self.builder.target

    @property
    def is_tuned(self) -> bool:
        return self.config.tensorrt.tune and not self.target.is_portable

    def variant(self, precision: str) -> VariantPaths:
        return VariantPaths.of(self.name, precision, self.target.name)

    def wildcards(self, precision: str) -> dict[str, str]:
        return {"model": self.name, "precision": precision, "target": self.target.name}

    def settings(self, step: str, wildcards: Wildcards) -> dict[str, Any]:
        return step_type(step).configure(self, wildcards).model_dump(mode="json")
