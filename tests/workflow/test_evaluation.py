"""An evaluation in several jobs, and the cards that jobs ask a cluster for."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.enums import Quietness
from snakemake.settings.types import DAGSettings, OutputSettings, ResourceSettings

from stagecast.errors import ConfigError
from stagecast.verify.evaluation import Scores, merge_scores
from stagecast.verify.measurements import Check, Role
from stagecast.workflow.paths import Work
from tests.support import HAS_GPU, ROOT, on_both
from tests.workflow.small import attempts


@on_both
def test_shards_give_the_figures_of_one_job_and_only_a_missing_one_runs_again(project):
    def evaluate(jobs):
        project.write("config/config.yaml", f"evaluation_jobs: {jobs}")
        before = attempts()
        project.make("evaluate")
        ran = [each for key, each in attempts().items() if key not in before and each.step == "score_frames"]
        checks = json.loads(next(Path("results/net/fp16").glob("*/evaluation.json")).read_text())["checks"]
        return checks, sorted(each.wildcards["shard"] for each in ran if not each.reused)

    project.use("Classifier", "labelled_rows")
    whole, shards = evaluate(1)
    assert (shards, whole[0]["frames"]) == (["1of1"], 28)
    assert {check["test"].partition("/")[2] for check in whole} == {"cuda" if HAS_GPU else "cpu"}
    assert evaluate(3) == (whole, [])
    project.forget("net", "measure_metric")
    assert evaluate(3) == (whole, ["1of3", "2of3", "3of3"])
    next(Path("results").rglob("2of3/scores.pickle")).unlink()
    project.forget("net", "measure_metric")
    assert evaluate(3) == (whole, [])  # the store has it


def test_a_metric_that_keeps_no_list_of_frames_cannot_be_merged():
    class Total:
        name = "total"

    shard = [Scores(Check(subject="", role=Role.BACKEND, ref="", test="", frames=1), [Total(), Total()])]
    with pytest.raises(ConfigError, match=r"total keeps no list `frames`.*evaluation_jobs to 1"):
        merge_scores([shard, shard])


def test_every_job_that_needs_a_gpu_asks_slurm_for_its_model_and_no_other_does(deployed):
    slurm = pytest.importorskip("snakemake_executor_plugin_slurm.utils")
    deployed.edit(tensorrt={"gpu": "NVIDIA H100 80GB HBM3", "slurm_gpu_model": "h100"})
    deployed.make(Work("net").plan)

    def requests():
        with SnakemakeApi(OutputSettings(quiet={Quietness.ALL})) as api:
            workflow = api.workflow(ResourceSettings(cores=1), snakefile=ROOT / "Snakefile")
            workflow.dag(DAGSettings(targets={"evaluate", "benchmark"})).execute_workflow("dryrun")
            asked = {job.rule.name: slurm.set_gres_string(job).strip() for job in workflow._workflow.dag.jobs}
        return {rule: option for rule, option in asked.items() if option}

    on_a_card = ["engine", "tune", "verify_stage", "verify_pipeline", "score_frames", "benchmark_variant"]
    assert requests() == dict.fromkeys(on_a_card, "--gpus=h100:1")
    deployed.edit(tensorrt={"gpu": "portable", "slurm_gpu_model": "h100"})
    assert not requests()


@pytest.mark.slow
def test_on_slurm_an_evaluation_is_eight_jobs_whose_result_holds_without_it(project):
    if not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True).returncode:
        pytest.skip("needs a running Slurm; tests/slurm.sh starts one")
    project.use("Classifier", "labelled_rows", tensorrt={"gpu": "portable"}).deploy()
    options = "--workflow-profile slurm --slurm-status-command squeue --slurm-no-account --retries 0 --cores 1"
    quickly = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    assert "on 28 frames" in project.stagecast("run", *options.split(), *quickly.split(), "evaluate")
    finished = attempts()
    assert sum(each.step == "score_frames" for each in finished.values()) == 8
    project.make("evaluate")
    assert attempts().keys() == finished.keys()
