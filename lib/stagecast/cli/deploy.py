"""`stagecast.deploy`: a live model and its samples become an ordinary project, in which the workflow runs."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from pydantic import TypeAdapter

from stagecast.cli.workflow import run_with_progress
from stagecast.errors import ConfigError, DataError, StagecastError, describe
from stagecast.model import stored
from stagecast.model.building import build_model, has_forward
from stagecast.model.config import ModelConfig
from stagecast.model.project import config_file, parse
from stagecast.model.samples import model_inputs, sample_file, save_sample
from stagecast.model.split import split_frames
from stagecast.model.stages import Backend, check_name
from stagecast.model.trees import tree_map_only
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.loading import load
from stagecast.runtime.paths import REPORT, ModelPaths
from stagecast.runtime.pipeline import StagedPipeline
from stagecast.verify.reference import forward_predictor
from stagecast.verify.reports import Report
from stagecast.workflow.closing import Outcome, closing_text
from stagecast.workflow.deployment import Deployment
from stagecast.workflow.imports import is_own_code
from stagecast.workflow.ledger import Ledger

CONFIG_HEADER = """\
# stagecast.deploy writes this file, and stops if it finds it changed. To set a key, pass it to deploy as a keyword
# argument, as in verification={"agreement": {"center": 0.2}}. After an edit, use `stagecast run` in place of deploy.
"""


@dataclass(frozen=True)
class Deployed:
    """What `deploy` made.

    Attributes:
        folder: The project's folder, in which the `stagecast` commands work too.
        name: The model's name in that project.
        reports: The content of each precision's report.json, by precision.
    """

    folder: Path
    name: str
    reports: dict[str, Report]

    @property
    def verdict(self) -> str:
        """`passed`, or `partial` if any precision's is."""
        return "passed" if all(report.verdict == "passed" for report in self.reports.values()) else "partial"

    def load(
        self, backend: Backend | str | None = None, precision: str | None = None, **options: Any
    ) -> StagedPipeline:
        """Open the deployed model as a callable from a sample to predictions.

        Args:
            backend: By default TensorRT where there is a GPU, and else ONNX Runtime.
            precision: By default the last of those that were deployed.
            **options: Passed to `stagecast.load`, whose errors this raises too.
        """
        variant = self.folder / ModelPaths(self.name).folder / (precision or list(self.reports)[-1])
        return load(variant, backend or (Backend.TENSORRT if visible_gpus() else Backend.ONNX), **options)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.verdict}, see {self.folder / ModelPaths(self.name).page}>"


def deploy(
    model: torch.nn.Module,
    samples: Iterable[Mapping[str, Any]],
    folder: str | Path = "deploy",
    name: str = "net",
    precisions: Sequence[str] = ("fp16",),
    sequence: bool = False,
    **config: Any,
) -> Deployed:
    """Build and verify engines for a model. Only what changed since the last call is redone.

    Progress is shown as by `stagecast run`, and then a summary.

    Args:
        model: A module with its trained weights. It is left as it is.
        samples: Each holds the keyword arguments of one call of `forward`, and may hold `labels`.
        folder: Becomes an ordinary project, with the stored model and samples, the config and the results.
        name: The model's name in that project. One folder can hold several.
        precisions: Any of `fp32`, `fp16`, `bf16`, `int8`, `fp8` and `auto`.
        sequence: Whether the samples are consecutive frames, between which the model may keep state.
        **config: Any other key of a model's config, except `checkpoint` and `checkpoints`.

    Returns:
        The verdict and the reports, with a method `load`.

    Raises:
        ConfigError: An argument is not valid, or the model cannot be pickled.
        DataError: There are no samples, or one holds something other than tensors, arrays, numbers and text.
        DeclarationError: `name` cannot be a file name.
        StagecastError: The verdict is `failed`, or a step could not be done. It is the base of the others.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"deploy takes a torch.nn.Module, not a {type(model).__name__}.")
    if given := config.keys() & {"checkpoint", "checkpoints"}:
        raise ConfigError(f"deploy takes the model's own weights. Load them into it, and leave out `{given.pop()}`.")
    check_name(name, "model")
    project = Path(folder).expanduser().resolve()
    ledger = Ledger(project)
    inputs = project / "inputs" / name
    settings = {
        "model": _store_model(model, inputs, project, ledger),
        "checkpoint": {"from_model": True},
        "precisions": [precisions] if isinstance(precisions, str) else precisions,
        **config,
        "data": _store_samples(samples, inputs, project, ledger) | {"sequence": sequence} | config.get("data", {}),
    }
    as_json = TypeAdapter(Any).dump_python(settings, mode="json")
    configured = parse(ModelConfig, as_json, "deploy")
    if not configured.verification.saved_predictions:
        saved = _store_predictions(configured, inputs, project, ledger)
        as_json["verification"] = (as_json.get("verification") or {}) | {"saved_predictions": saved}
    ledger.write_text(project / config_file(name), CONFIG_HEADER + yaml.safe_dump(as_json, sort_keys=False))
    print(_run_workflow(project, name))
    ledger.remove_leftovers(list(inputs.iterdir()))
    results = project / ModelPaths(name).folder
    return Deployed(project, name, {each: Report.read(results / each / REPORT) for each in configured.precisions})


def _store_model(model: torch.nn.Module, folder: Path, project: Path, ledger: Ledger) -> dict[str, Any]:
    """Returns config's `model`. The file is named by its content, so earlier results load until they are replaced."""
    try:
        path = folder / f"model-{stored.identity_of(model)[:16]}.pt"
        if not ledger.keep(path):
            with ledger.replacing(path) as partial, partial.open("wb") as stream:
                stored.write_model(model, stream)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"the model cannot be stored: {describe(error)}. Remove that attribute, or name a function that builds "
            "the model in a project's config."
        ) from error
    arguments = {"path": str(path.relative_to(project)), "import_folders": _import_folders()}
    return {"target": stored.MODEL_TARGET, "args": arguments}


def _store_samples(samples: Iterable[Mapping[str, Any]], folder: Path, project: Path, ledger: Ledger) -> dict[str, Any]:
    """Returns config's `data`."""
    if isinstance(samples, Mapping | torch.Tensor):
        raise DataError(f"samples is a {type(samples).__name__}. Give a list of them, each {{argument: value}}.")
    folder.mkdir(parents=True, exist_ok=True)
    count = 0
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        for count, sample in enumerate(samples, start=1):
            for file in save_sample(sample_file(Path(draft), count - 1), sample):
                ledger.link(file, folder / file.name)
    # An earlier call's label files would otherwise be read with samples that have no labels.
    ledger.remove_leftovers([*folder.glob("*.safetensors"), *folder.glob("*.labels")])
    if not count:
        raise DataError("samples is empty. At least one is needed.")
    return {"target": stored.SAMPLES_TARGET, "args": {"path": str(folder.relative_to(project)), "count": count}}


def _store_predictions(config: ModelConfig, folder: Path, project: Path, ledger: Ledger) -> str | None:
    """Save the predictions for one frame, and return the file's name.

    The workflow imports the model's code anew. This file shows whether that code computes what the caller's did.
    """
    model = build_model(config.model, project)
    if not has_forward(model):
        return None
    with torch.random.fork_rng(devices=[]):
        part = split_frames(config.data, project).verify
        place = part.indices[0]
        predictions = forward_predictor(model, torch.device("cpu"), [])(model_inputs(part.source[place]))
    path = folder / "predictions.pt"
    with ledger.replacing(path) as partial, partial.open("wb") as stream:
        # torch's safe loader takes no NumPy values, which many detectors return.
        torch.save({place: tree_map_only((np.ndarray, np.generic), torch.tensor, predictions)}, stream)
    return str(path.relative_to(project))


def _import_folders() -> list[str]:
    """The folders from which this process has imported code that is not installed."""
    folders = {
        stored.import_folder(name, file)
        for name, _, file in stored.top_level_modules()
        if name != "stagecast" and is_own_code(file)
    }
    return sorted(str(folder) for folder in folders if folder)


def _run_workflow(project: Path, name: str) -> str:
    """Returns the text that ends a run."""
    with contextlib.chdir(project):
        deployment = Deployment({"select": [name]})
        deployment.currency(name)  # so that it can tell this run's jobs from earlier ones
    failure = run_with_progress(name, project)
    with contextlib.chdir(project):
        outcome = Outcome.of(deployment)
        text = closing_text(deployment, outcome, project).strip()
    if failure is None:
        return text
    if config_file(name) in text:
        text += f"\n`deploy` writes {config_file(name)}, so pass such keys to it as keyword arguments."
    is_explained = outcome.errors or any(each.report.failures for each in outcome.results)
    raise StagecastError(text if is_explained else failure)
