"""Judging a variant's measurements, and publishing it. Until then the variant before it stays as it was."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from stagecast.hashing import text_hash
from stagecast.model.config import Verification
from stagecast.provenance import git_commit, package_version
from stagecast.runtime.paths import KERNELS, WARM_UP_FRAME, VariantPaths
from stagecast.runtime.records import Manifest, Plan
from stagecast.verify.measurements import PIPELINE, Measurements, Role
from stagecast.verify.reports import Report
from stagecast.verify.verdict import judge
from stagecast.workflow.job import Job
from stagecast.workflow.manifest import Assembly, read_tuning
from stagecast.workflow.paths import PROJECT, Work
from stagecast.workflow.step import ConfiguredModel, Step, Wildcards


class Verdict(Step):
    is_stored = False

    assembly: Assembly
    verification: Verification
    config: dict[str, Any]  # it decides nothing here, and is only copied into the manifest

    class Inputs(NamedTuple):
        plan: Path
        model: Path
        graphs: list[Path]
        builds: list[Path]
        tunings: list[Path]
        export_checks: list[Path]
        stage_checks: list[Path]
        pipeline_checks: Path

    class Outputs(NamedTuple):
        manifest: Path
        report: Path

    @classmethod
    def configure(cls, model: ConfiguredModel, wildcards: Wildcards) -> Self:
        config = model.config.model_dump(mode="json", exclude={"precisions", "verification", "fit"})
        return cls(assembly=Assembly.of(model), verification=model.config.verification, config=config)

    def run(self, job: Job, inputs: Inputs, outputs: Outputs) -> None:
        plan = Plan.read(inputs.plan)
        variant = VariantPaths.of(job.model, job.wildcards["precision"], job.wildcards["target"])
        manifest = self.assembly.manifest(job, inputs, variant, variant.weights)
        manifest.code = plan.code
        manifest.checkpoint = plan.checkpoint
        manifest.provenance = self._provenance(plan)
        measured = {
            stage: Measurements.read(export).joined(Measurements.read(shipped))
            for stage, export, shipped in zip(plan.graphs, inputs.export_checks, inputs.stage_checks, strict=True)
        }
        for stage, each in measured.items():
            if not manifest.graphs[stage].accelerated:  # its module was measured in case tuning chose it
                each.checks = [check for check in each.checks if check.role is not Role.ACCELERATED]
        measured[PIPELINE] = Measurements.read(inputs.pipeline_checks)
        measured[PIPELINE].notes += read_tuning(inputs).notes
        _publish(job, variant, manifest, judge(plan, manifest, measured, self.verification))

    def _provenance(self, plan: Plan) -> dict[str, Any]:
        return {
            "config": self.config,
            "checkpoint": next(iter(plan.checkpoint.files.values()), None),
            "data": plan.data.model_dump(include={"files", "packages"}),
            "plugin_libraries": self.assembly.machine.plugin_hashes,
            "versions": {"stagecast": package_version("stagecast"), **self.tools},
            "framework": self.framework,
            "git_commit": git_commit(PROJECT),
        }


def _publish(job: Job, variant: VariantPaths, manifest: Manifest, report: Report) -> None:
    work = Work(job.model)
    ledger = job.ledger(variant.folder)
    texts = {variant.manifest: manifest.as_text(), variant.report: report.as_text()}
    texts[variant.latest_report] = texts[variant.report]
    # Check every path before replacing any, so that a user's file in the way leaves the old variant whole.
    for name, content in manifest.files.items():
        ledger.require(variant.folder / name, content)
    for path, text in texts.items():
        ledger.require(path, text_hash(text))
    for name in manifest.files:
        source = work.weights if name == manifest.weights else work.variant(manifest.precision).folder / name
        ledger.link(source, variant.folder / name)
    for path, text in texts.items():
        ledger.write_text(path, text)
    # What a renamed stage left behind must not lie beside a report that did not check it.
    tuned = [variant.target_folder / name for name in (KERNELS, WARM_UP_FRAME)]
    ledger.remove_leftovers([*variant.folder.glob("*.onnx*"), *variant.target_folder.glob("*.engine"), *tuned])
