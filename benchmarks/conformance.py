"""PyTorch's operator database through the export and its passes, on ONNX Runtime against PyTorch."""

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.conformance_cases import Call, Calls, calls_of
from stagecast import GraphStage
from stagecast.errors import ExportError
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.passes.sessions import ExactSession
from stagecast.model.config import Onnx

SAMPLES = 12
EXPORTERS = {"dynamo": True, "tracing": False}
# From best to worst. An operator has the worst outcome of its samples.
NO_SAMPLE, RIGHT, PARTLY_REFUSED, REFUSED = "no sample fits a stage", "right", "right or refused", "refused"
STOPPED, WRONG = "ONNX Runtime raises", "wrong"
OUTCOMES = [NO_SAMPLE, RIGHT, PARTLY_REFUSED, REFUSED, STOPPED, WRONG]

Result = tuple[str, str]  # an outcome and its reason


def operators() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    return {each.full_name: each for each in op_db if torch.float32 in each.supported_dtypes("cpu")}


def survey(operator: Any, dynamo: bool, samples: int = SAMPLES) -> Result:
    with warnings.catch_warnings(action="ignore"):
        calls = calls_of(operator, samples)
        results = _check(calls, dynamo) if calls else [(NO_SAMPLE, "")]
    outcome, reason = max(results, key=lambda result: OUTCOMES.index(result[0]))
    if outcome == REFUSED and (RIGHT, "") in results:
        return PARTLY_REFUSED, reason
    return outcome, reason


def _check(calls: Sequence[Call], dynamo: bool) -> list[Result]:
    """One result for each call. Where their graph fails, each is tried alone, so that no error hides a wrong value."""
    try:
        session = ExactSession(_export(calls, dynamo))
        return [_compare(session, calls, index) for index in range(len(calls))]
    except Exception as error:
        if len(calls) > 1:
            return [result for call in calls for result in _check([call], dynamo)]
        if isinstance(error, ExportError):
            return [(REFUSED, str(error))]
        if "onnxruntime" in type(error).__module__:
            return [(STOPPED, f"{calls[0]}: {error}")]
        return [(WRONG, f"{calls[0]}: {type(error).__name__}: {error}")]


def _export(calls: Sequence[Call], dynamo: bool) -> Any:
    # A stage needs an input, also for an operator that takes none.
    example = _named([tensor for call in calls for tensor in call.tensors]) or {"x0": torch.zeros(1)}
    module = Calls(calls)
    outputs = [f"y{index}" for index in range(len(module(*example.values())))]
    return export_stage(GraphStage("graph", module, list(example), outputs), example, Onnx(dynamo=dynamo))[0]


def _compare(session: ExactSession, calls: Sequence[Call], index: int) -> Result:
    call = calls[index]
    before = [tensor for other in calls[:index] for tensor in other.tensors]
    after = [tensor for other in calls[index + 1 :] for tensor in other.tensors]
    first = sum(len(other(other.tensors)) for other in calls[:index])
    for edge, inputs, expected in call.edges():
        feeds = _named([*before, *inputs, *after] or [torch.zeros(1)])
        actual = session.run({name: tensor.numpy() for name, tensor in feeds.items()})
        if difference := call.difference(inputs, expected, actual[first : first + len(expected)]):
            return WRONG, f"{call}, {edge}: {difference}"
    return RIGHT, ""


def _named(tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"x{index}": tensor for index, tensor in enumerate(tensors)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run again; by default, all that have no result yet")
    parser.add_argument("--results", type=Path, default=Path("results/conformance.json"))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--samples", type=int, default=SAMPLES, help="the most for one operator")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    torch._C._jit_set_onnx_log_output_stream("stderr")  # the tracer prints each graph that it fails on
    database = operators()
    for exporter in options.exporters:
        done = results.setdefault(exporter, {})
        for name in options.names or sorted(database.keys() - done.keys()):
            done[name] = (STOPPED, "the process died")  # what the next run finds if it does
            options.results.write_text(json.dumps(results, indent=1))
            done[name] = outcome, reason = survey(database[name], EXPORTERS[exporter], options.samples)
            if outcome in (STOPPED, WRONG):
                print(exporter, name, outcome, reason, flush=True)
    options.results.write_text(json.dumps(results, indent=1))
    counts = {exporter: Counter(outcome for outcome, _ in done.values()) for exporter, done in results.items()}
    rows = [[outcome, *(count[outcome] for count in counts.values())] for outcome in OUTCOMES]
    print(tabulate(rows, ["operators", *counts], "github"))
    sys.exit(any(count[WRONG] for count in counts.values()))


if __name__ == "__main__":
    main()
