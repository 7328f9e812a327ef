"""A small project of two graphs, with its code, weights and frames in files of its own."""

import os
from pathlib import Path

import torch

from stagecast.workflow.job_record import read_records

NET = """
import torch
from layers import activation
from stagecast import GraphStage, TorchStage

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.Linear(8, 8), activation())

    def build_stages(self):
        return [
            GraphStage("first", self.first, ("x",), ("h",), onnx_dynamic_axes={"x": {0: "rows"}}),
            GraphStage("last", self.last, ("h",), ("y",), onnx_dynamic_axes={"h": {0: "rows"}}),
        ]

def samples():
    return [{"x": x} for x in torch.load("frames.pt")]
"""
CONFIG = {
    "model": {"target": "net:Net"},
    "checkpoint": "net.pt",
    "data": {"target": "net:samples"},
    "precisions": ["fp16"],
    "onnx": {"dynamo": False},
}
WORK = ("export", "verify_export", "precision", "engine", "verify_stage", "verify_pipeline", "verdict")


def weights(first=0, last=0):
    def layer(prefix, seed):
        generator = torch.Generator().manual_seed(seed)
        return {f"{prefix}.weight": 0.3 * torch.randn(8, 8, generator=generator), f"{prefix}.bias": torch.zeros(8)}

    return layer("first", first) | layer("last.0", last)


def start(project):
    project.write("net.py", NET)
    project.write("layers.py", "from torch.nn import ReLU as activation\n")
    project.configure(**CONFIG)
    torch.save(weights(), project.folder / "net.pt")
    torch.save(torch.linspace(-1, 1, 2 * 40).view(2, 5, 8), project.folder / "frames.pt")
    return project


def move_in_older(content, name):
    torch.save(content, "other")
    os.utime("other", (0, 0))
    Path("other").replace(name)


def attempts(models=("net",)):
    return {record.attempt: record for model in models for record in read_records(model).values()}


def redone_by(run, models=("net",)):
    """The jobs that did their work anew, and did not take it from the store."""
    before = attempts(models)
    run()
    records = [each for key, each in attempts(models).items() if key not in before and each.step in WORK]
    return {_short_name(each) for each in records if not each.reused}


def _short_name(record):
    values = [value for name, value in record.wildcards.items() if name != "target" and value not in ("net", "fp16")]
    return " ".join([record.step, *values])
