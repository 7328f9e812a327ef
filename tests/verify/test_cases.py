"""Deployments that are wrong must fail, and honest ones must not, whoever wrote the model."""

import math
from pathlib import Path
from unittest import mock

import onnx
import pytest
import torch

import stagecast
from stagecast.cli.debug import debug
from stagecast.errors import ArtifactError, ExportError, InputError, StagecastError
from stagecast.graph.export import exporter
from stagecast.graph.passes.graph import export_graph, import_graph
from stagecast.model.config import ShapeRange, Verification
from stagecast.runtime.records import Manifest, Plan
from stagecast.verify.comparison import Frame
from stagecast.verify.edge_frames import at_other_sizes
from stagecast.verify.gates import Gates
from stagecast.verify.measurements import PIPELINE, Measurements
from stagecast.verify.verdict import judge
from stagecast.workflow.paths import Work
from tests.support import HAS_GPU, assert_brief, assert_good, compared, on_both
from tests.verify.mutations import change_constant, plant

BACKEND = "tensorrt" if HAS_GPU else "onnx"


def use(project, model, samples="rows", precision="fp32", args=None, **config):
    targets = {"model": {"target": f"tests.verify.cases:{model}", "args": args or {}}}
    targets["data"] = {"target": f"tests.verify.cases:{samples}"}
    project.configure(**targets | {"checkpoint": {"seed": 0}, "precisions": [precision]} | config)
    return project


def output_for(project, x, precision="fp32"):
    return project.load(BACKEND, precision=precision)({"x": x})["output"]


@on_both
def test_an_epsilon_stays(project):
    assert_good(use(project, "Epsilon", "positive_rows").deploy())
    assert output_for(project, torch.zeros(3, 8)).isfinite().all()


def without_epsilon():
    """An exporter that takes `+ 1e-8` for `+ 0`."""
    export_stage = exporter.export_stage

    def export(*arguments):
        model, rewrites = export_stage(*arguments)
        graph = import_graph(model)
        for tensor in graph.tensors().values():
            if getattr(tensor, "values", None) is not None and tensor.values.size == 1 and 0 < tensor.values < 1e-6:
                tensor.values = tensor.values * 0
        return export_graph(graph), rewrites

    return export


def test_an_export_that_is_wrong_only_on_edge_inputs_fails_under_any_tolerance_and_debug_names_its_module(project):
    use(project, "Epsilon", "positive_rows", "fp16", verification={"tolerance": 1e9}, onnx={"dynamo": False})
    project.edit(graphs=["."])
    faulty = without_epsilon()
    with (
        mock.patch.object(exporter, "export_stage", faulty),
        mock.patch("stagecast.verify.locate_export.export_stage", faulty),
    ):
        report = project.deploy()
        (found,) = debug("net", "fp16", "probe")
    assert (report.verdict, report.suggestion) == ("failed", None)
    assert "the fp32 export does not compute what the module does" in report.failures[0]
    assert "on inputs of zeros" in report.failures[0]
    assert found == "model: on inputs of zeros, the export leaves PyTorch in module 'prepare.1' (Normalize)."


@on_both
def test_an_azimuth_has_its_sign_on_the_axes(project):
    assert_good(use(project, "Azimuth").deploy())
    x = torch.tensor([[-1.0, 0.0], [-0.0, 1.0]]).repeat(1, 4)
    assert output_for(project, x).tolist() == pytest.approx([math.pi, math.pi / 2])


@on_both
def test_adaptive_pooling_is_right_at_every_size(project):
    assert_good(use(project, "Pyramid", "images", "fp16").deploy())
    for size in ((17, 25), (41, 50), (64, 101)):
        x = torch.randn(1, 3, *size)
        torch.testing.assert_close(output_for(project, x, "fp16"), project.load("pytorch").model(x), atol=0.005, rtol=0)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_branch_on_values_is_not_baked_in(project, dynamo):
    with pytest.raises(ExportError, match=r"cases.py:\d+\n.*x.abs\(\).max\(\) > 10"):
        use(project, "ValueBranch", onnx={"dynamo": dynamo}, graphs=["."]).deploy()
    assert_good(use(project, "ValueBranch", onnx={"dynamo": dynamo}).deploy())
    x, model = 100 * torch.randn(25, 8), project.load("pytorch", precision="fp32").model
    torch.testing.assert_close(output_for(project, x), model(x), atol=1e-3, rtol=1e-3)


@on_both
def test_every_backend_enforces_the_profile(project):
    assert_good(use(project, "SizeBranch").deploy())
    for backend in ("pytorch", "onnx", BACKEND):
        with pytest.raises(InputError, match="x has 200 on axis 0"):
            project.load(backend, precision="fp32")({"x": torch.randn(200, 8)})


def test_a_branch_on_a_size_inside_the_profile_fails(project):
    shapes = {"x": {"min": [1, 8], "opt": [25, 8], "max": [200, 8]}}
    report = use(project, "SizeBranch", onnx={"dynamo": False}, stages={"model": {"input_shapes": shapes}}).deploy()
    assert "the largest shape" in report.failures[0]


def test_float64_arithmetic_is_never_narrowed(project):
    report = use(project, "TimeLags", "times", graphs=["."]).deploy()
    assert report.verdict == "failed"
    assert "float64" in report.failures[0]
    assert_good(report := use(project, "TimeLags", "times").deploy())
    assert any("forward stays in PyTorch" in note and "float64" in note for note in report.notes)


def test_tiny_scores_that_disagree_fail_with_their_scale_and_top_agreement(project):
    report = use(project, "ReversedChannels", onnx={"dynamo": False}).deploy()
    assert (report.verdict, report.suggestion) == ("failed", None)
    for part in ("values reach 0.0", "relative error", "top-1 agreement", "a fault, not rounding", "in channel"):
        assert part in report.failures[0]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_wrong_scores_beside_pixels_fail_and_get_no_tolerance(project, precision):
    assert_good(use(project, "PixelsAndScores", precision=precision, onnx={"dynamo": False}).deploy())
    planted = project.deploy(
        after_precision=lambda path: plant(path, change_constant("score", "Gemm", 2, lambda b: -b))
    )
    report = use(
        project, "PixelsAndScores", precision=precision, args={"is_planted": True}, onnx={"dynamo": False}
    ).deploy()
    assert [(each.verdict, each.suggestion) for each in (planted, report)] == [("failed", None)] * 2


@pytest.mark.parametrize(("glue", "problem"), [("is honest", None), ("spoils", "a fault"), ("loses", "missing")])
def test_a_prediction_with_a_row_a_box_is_compared_on_the_matched_boxes(project, glue, problem):
    report = use(project, "BoxesWithVelocity", args={"glue": glue}, onnx={"dynamo": False}).deploy()
    if problem is None:
        assert_good(report)
        assert "velocity" in [finding.name for finding in report.checks[-1].findings]
    else:
        assert report.verdict == "failed"
        assert problem in report.failures[0].partition("velocity: ")[2]


def test_a_rare_class_cannot_vanish_among_the_allowed_flips(project):
    data = {"target": "tests.verify.cases:rows", "args": {"least": 5000}}
    report = use(project, "LosesRareClass", data=data, onnx={"dynamo": False}).deploy()
    findings = {finding.name: finding for finding in report.checks[-1].findings}
    assert (findings["labels"].status, findings["labels by class"].status) == ("held", "failed")
    assert "class 1 lost" in findings["labels by class"].detail


def test_a_configured_mismatch_holds_whatever_the_output_is_called():
    labels = torch.arange(1000) % 2
    check = compared([{"class_ids": labels}], [{"class_ids": labels.index_fill(0, torch.tensor(1), 0)}])
    assert {each.status for each in Gates(Verification(), "fp16").judge(check)} == {"held"}
    strict = Verification(tolerance={"class_ids": {"mismatch": 0}})
    assert "failed" in {each.status for each in Gates(strict, "fp16").judge(check)}


def test_a_forward_that_gives_nan_is_blamed_itself(project):
    (failure,) = use(project, "GivesNan", onnx={"dynamo": False}).deploy().failures
    assert "the model itself gives NaN" in failure
    assert "build_stages" not in failure


@on_both
@pytest.mark.parametrize("units", [{}, {"times": 1e-4}, {"times": 1e4}, {"plus": 4000.0}, {"beside": 1000.0}])
def test_units_change_no_verdict(project, units):
    use(project, "InUnits", precision="fp16", args=units, onnx={"dynamo": False})
    assert_good(project.deploy())
    slightly_wrong = change_constant("body.2", "Gemm", 1, lambda weight: weight * 1.05)
    report = project.deploy(after_precision=lambda path: plant(path, slightly_wrong))
    assert (report.verdict, report.suggestion) == ("failed", None)


def test_no_box_on_either_side_is_partial_even_where_the_engines_ran(project):
    def verdict_as_if_on_a_gpu(**args):
        data = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 2}}
        name, quick = "centerpoint_demo", {"precisions": ["fp32"], "onnx": {"dynamo": False}}
        report = project.use_shipped(name, args=args, data=data, tensorrt={"gpu": "portable"}, **quick).deploy(name)
        work, plan = Work(name).variant("fp32", report.target), Plan.read(Work(name).plan)
        files = {stage: work.stage_checks(stage) for stage in plan.graphs} | {PIPELINE: work.pipeline_checks}
        measured = {subject: Measurements.read(path) for subject, path in files.items()}
        for check in (check for each in measured.values() for check in each.checks):
            check.test = check.test.replace("onnx", "tensorrt")
        manifest = Manifest.read(Path("results", name, "fp32", report.target, "manifest.json"))
        return judge(plan, manifest, measured, Verification())

    assert verdict_as_if_on_a_gpu().verdict == "passed"
    report = verdict_as_if_on_a_gpu(score_threshold=0.9999)
    assert report.verdict == "partial"
    assert "whole pipeline: boxes: neither side found a box, which proves nothing" in report.not_checked


def test_a_failed_evaluation_fails_the_variant_for_load_and_bundle(project):
    project.write("config/config.yaml", "bundle_partial: true")
    gates = {"metric": {"target": "tests.nets:accuracy"}, "expected_metric": 1.5}
    assert_good(project.use("Classifier", "labelled_rows", verification=gates).deploy())
    with pytest.raises(StagecastError, match="expected accuracy"):
        project.make("evaluate", "bundle")
    with pytest.raises(StagecastError, match="expected accuracy"):
        project.make("bundle")
    assert not list(Path("results").rglob("bundle.json"))
    with pytest.raises(ArtifactError, match=r"failed verification; see .*evaluation.json"):
        project.load("onnx")
    assert "up to date, failed" in project.stagecast("status")
    project.edit(verification=gates | {"expected_metric": 1})
    project.make("bundle")
    assert stagecast.load(next(Path("results").rglob("bundle")), "onnx")


def test_a_frame_at_the_largest_shape_has_no_voxel_twice():
    coordinates = torch.randint(40, (300, 3)).unique(dim=0).int()
    profile = {"x": ShapeRange(min=[1, 3], opt=[300, 3], max=[5000, 3])}
    *_, largest = at_other_sizes(Frame("a frame", lambda: {"x": coordinates}), ["x"], profile)
    grown = largest.read()["x"]
    assert (len(grown.unique(dim=0)), grown.dtype) == (5000, torch.int32)
    assert (grown.min(), grown.max()) == (0, 39)


def test_every_graph_that_ships_passes_the_checker(project):
    use(project, "Pyramid", "images", precisions=["fp32", "fp16", "bf16", "int8"], onnx={"dynamo": True}).make("onnx")
    graphs = list(Path("results/net").glob("*/model.onnx"))
    assert len(graphs) == 4
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)


def test_a_crash_in_native_code_is_a_failed_row_with_its_cause(project):
    output = use(project, "Crashes").run(succeeds=False)
    assert_brief(output, "error: net, plan: native code crashed with SIGSEGV")
    assert "SIGSEGV" in Path("results/summary.csv").read_text()
