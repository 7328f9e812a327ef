"""A verified variant as a folder of its own."""

import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from stagecast.errors import StagecastError
from stagecast.hashing import file_hash
from stagecast.runtime.current_verdict import current_verdict
from stagecast.runtime.paths import VariantPaths
from stagecast.runtime.records import Manifest
from stagecast.workflow.job import Job
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class WriteBundle(Step):
    is_stored = False

    bundle_partial: bool

    class Inputs(NamedTuple):
        plan: Path
        model: Path
        manifest: Path
        report: Path
        frames: list[Path]
        gates: list[Path]

    class Outputs(NamedTuple):
        description: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        return cls(bundle_partial=model.project.bundle_partial)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        from stagecast.workflow.bundling import fill_bundle

        variant = VariantPaths.of(job.model, job.wildcards["precision"], job.wildcards["target"])
        verdict, source = current_verdict(variant, Manifest.read(inputs.manifest))
        if verdict not in ("passed", "partial"):
            raise StagecastError(f"a variant that failed verification is not bundled. See {source}.")
        if verdict == "partial" and not self.bundle_partial:
            raise StagecastError(
                "the verdict is only partial. To bundle it so marked, pass --partial to `stagecast bundle`, "
                "or --config bundle_partial=true to `stagecast run`."
            )
        ledger = job.ledger(variant.folder)
        destination = outputs.description.parent
        with tempfile.TemporaryDirectory(dir=variant.target_folder, prefix=".bundle") as draft:
            fill_bundle(job, Path(draft), variant, inputs.plan, inputs.model, inputs.frames)
            files = {path: destination / path.relative_to(draft) for path in Path(draft).rglob("*") if path.is_file()}
            # Check every path before replacing any, so that a user's file in the way leaves the old bundle whole.
            for source, path in files.items():
                ledger.require(path, file_hash(source))
            for source, path in files.items():
                ledger.link(source, path)
        ledger.remove_leftovers(list(destination.rglob("*")))
