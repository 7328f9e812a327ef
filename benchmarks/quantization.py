"""The demos in each precision on unseen frames, and stagecast's graphs beside NVIDIA Model Optimizer's."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from tabulate import tabulate

from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from stagecast.graph.quantization.quantizer import Quantizer
from stagecast.model.config import Quantization
from stagecast.runtime.paths import ModelPaths, frame_files
from stagecast.runtime.records import quantized_share
from stagecast.verify.reports import Evaluation, JudgedCheck, Report
from tests.support import Project

DEMOS = ("centerpoint_demo", "bevfusion_demo", "ptv3_demo")
# The outputs that are compared: BEVFusion's others are in no fixed order.
COMPARED = {"centerpoint_demo": None, "bevfusion_demo": ["peak_score"]}
HEADERS = ["model", "precision", "verdict", "backend", "frames", "quantized", "fp32", "metric", "drop, 95%"]
DENSE = "backbone_neck_head"
MODEL_OPTIMIZER = """
import sys, time, numpy, onnx
from modelopt.onnx.autocast import convert_to_mixed_precision
from modelopt.onnx.quantization import quantize
precision, source, frames, result = sys.argv[1:]
start = time.perf_counter()
if precision == "fp16":
    model = convert_to_mixed_precision(source, keep_io_types=True, calibration_data=frames, providers=["cpu"])
    onnx.save(model, result)
else:
    quantize(source, "int8", dict(numpy.load(frames)), "max", calibration_eps=["cpu"], output_path=result)
print(time.perf_counter() - start)
"""


def accuracy(project: Project, name: str, precisions: list[str], **changes: object) -> list[list[object]]:
    """A gate that fails is a result too, so the run's exit code is not checked."""
    project.use_shipped(name, precisions=precisions, **changes)
    subprocess.run(project.command("run", "--cores", "all", "evaluate"), capture_output=True)
    rows = []
    for precision in precisions:
        report = project.report(name, precision)
        path = Path("results", name, precision, report.target, "evaluation.json")
        rows += [_row(report, check) for check in Evaluation.read(path).checks]
    return rows


def by_method(project: Project, name: str) -> list[list[object]]:
    """INT8 in the other ways: each calibration for a detector; no smoothing, and QAT, for the transformer."""
    methods = {each: {"quantization": {"calibration": each}} for each in ("percentile", "mse", "entropy")}
    if name == "ptv3_demo":
        project.use_shipped(name).stagecast("fit", name, "--qat", "--output", "qat.safetensors")
        methods = {"no SmoothQuant": {"quantization": {}}, "QAT": {"checkpoint": "qat.safetensors"}}
    return [
        [name, f"int8, {method}", *row[2:]]
        for method, changes in methods.items()
        for row in accuracy(project, name, ["int8"], **changes)
    ]


def on_kitti(project: Project, path: Path) -> list[list[object]]:
    """The demo's network, fitted to these very frames: its score says nothing, but its drop does."""
    name, frames = DEMOS[0], {"format": "kitti", "path": str(path)}
    project.use_shipped(
        name,
        args={"classes": ["car", "truck", "pedestrian", "cyclist"], "point_range": [0, -38.4, -3, 70.4, 38.4, 5]},
        data={**frames, "verification_frames": 24},
        checkpoint="kitti.safetensors",
        precisions=["int8", "fp8"],
        fit={"steps": 500},
    )
    project.stagecast("fit", name, "--output", "kitti.safetensors")
    project.deploy(name)
    reports = [project.report(name, precision) for precision in ("int8", "fp8")]
    return [_row(report, report.checks[-1]) for report in reports]


def _row(report: Report, check: JudgedCheck) -> list[object]:
    metric = check.metric
    assert metric
    share = quantized_share(layer for stage in report.stages for layer in stage.layers)
    scores = [side[metric.name] for side in (metric.reference, metric.test)]
    interval = "{:.4f} to {:.4f}".format(*metric.interval)
    return [report.model, report.precision, report.verdict, check.test, check.frames, share, *scores, interval]


def compare(name: str, python: Path) -> list[list[object]]:
    """Both tools get the same export and frames, and the range probe runs both results with true rounding."""
    paths = ModelPaths(name)
    source, exported = paths.exported(DENSE), onnx.load(paths.exported(DENSE))
    calibration, more, unseen = (
        [safetensors.numpy.load_file(path) for path in frame_files(paths.recorded(part, DENSE))]
        for part in ("calibrate", "quantize", "verify")
    )
    exact = RangeProbe(exported)

    def error(model: onnx.ModelProto) -> float:
        probe, errors = RangeProbe(model), []
        for frame in unseen:
            expected, actual = (each.run(frame).outputs for each in (exact, probe))
            errors += [
                np.linalg.norm(actual[key] - expected[key]) / np.linalg.norm(expected[key])
                for key in COMPARED[name] or expected
            ]
        return float(np.mean(errors))

    def row(precision: str, tool: str, model: onnx.ModelProto, seconds: float) -> list[object]:
        operators = [node.op_type for node in model.graph.node]
        dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
        layers = sum(len(node.input) > 1 and {*node.input[:2]} <= dequantized for node in model.graph.node)
        return [name, precision, tool, error(model), operators.count("Cast"), layers, seconds]

    rows = []
    for precision, frames in (("fp16", calibration[:1]), ("int8", calibration + more)):
        start, model = time.perf_counter(), exported
        if precision == "int8":
            quantizer = Quantizer(exported, frames.copy, Quantization())
            model = quantizer.quantized(precision, quantizer.candidates)
        model = convert_precision(model, "fp16", frames[: len(calibration)]).model
        rows.append(row(precision, "stagecast", model, time.perf_counter() - start))
        np.savez("frames.npz", **{key: np.concatenate([frame[key] for frame in frames]) for key in frames[0]})
        command = [python, "-c", MODEL_OPTIMIZER, precision, source, "frames.npz", "theirs.onnx"]
        seconds = float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])
        rows.append(row(precision, "Model Optimizer", onnx.load("theirs.onnx"), seconds))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modelopt", type=Path, help="a Python that has nvidia-modelopt[onnx], to compare with it")
    parser.add_argument("--models", nargs="*", choices=DEMOS, default=DEMOS)
    parser.add_argument("--kitti", type=Path, help="labelled KITTI frames, to fit a model to and quantize")
    parser.add_argument("--precisions", nargs="*", default=["fp16", "int8", "fp8"])
    parser.add_argument("--methods", action="store_true", help="also the other calibrations, and QAT")
    options = parser.parse_args()
    python, kitti = (path and path.absolute() for path in (options.modelopt, options.kitti))
    if kitti:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(tabulate(on_kitti(Project(Path(folder)), kitti), HEADERS, floatfmt=".4f"), flush=True)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            project = Project(Path(folder))
            rows = accuracy(project, name, options.precisions) if options.precisions else []
            print(tabulate(rows, HEADERS, floatfmt=".4f"), flush=True)
            if python and name in COMPARED:
                headers = ["model", "precision", "tool", "relative error", "casts", "quantized layers", "seconds"]
                print(tabulate(compare(name, python), headers, floatfmt=".3g"), flush=True)
            if options.methods:
                print(tabulate(by_method(project, name), HEADERS, floatfmt=".4f"), flush=True)


if __name__ == "__main__":
    main()
