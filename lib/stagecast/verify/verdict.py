"""From measurements and gates to a verdict."""

from collections.abc import Iterator, Mapping, Sequence

from stagecast.model.config import Verification
from stagecast.model.stages import Backend
from stagecast.runtime.records import Manifest, PlacedLayer, Plan, quantized_share
from stagecast.verify.gates import Gates, Status
from stagecast.verify.measurements import PIPELINE, REFERENCE_IS_NAN, Check, Measurements, Role
from stagecast.verify.reports import JudgedCheck, Report, StageSummary, Verdict
from stagecast.verify.suggestions import suggest_yaml

_BLAME = {
    Role.REPEAT: "the model itself gives different results on the same input. It is random in eval mode, which "
    "no backend can match, or it keeps state between frames, which needs `sequence: true` under `data`",
    Role.EXPORT: "the fp32 export does not compute what the module does. No tolerance applies to that",
    Role.IMPORT: "the model does not give the saved predictions, so its weights or arguments were imported wrongly, "
    "or its code on disk is not the code that made them",
    Role.STAGES: "the stages, run in PyTorch, do not give what forward() gives. The fault is in build_stages() "
    "or assemble_predictions()",
}
_MODEL_IS_NAN = "the model itself gives NaN or infinity in PyTorch. Check its weights and the frames"
_IMPORT_NOT_CHECKED = (
    "import not checked: a wrongly converted checkpoint agrees with itself on every backend. "
    "Set verification.saved_predictions, or expected_metric with labelled frames"
)
_SHIPPED = (Role.BACKEND, Role.PROBE)


def judge(plan: Plan, manifest: Manifest, measured: Mapping[str, Measurements], settings: Verification) -> Report:
    """`measured` holds each graph's measurements and, except for a bundle, the pipeline's, in order."""
    gates = Gates.of(plan, settings, manifest.precision)
    raw = [check for measurements in measured.values() for check in measurements.checks]
    checks = [judge_check(check, gates) for check in raw]
    executed = {check.subject for check in checks if _ran_engines(check)}

    failures = _failures(list(zip(raw, checks, strict=True)), manifest)
    shipped = [check for check in checks if check.role in _SHIPPED and check.findings]
    # A bundle's check adds to a verdict that covered the predictions, so it may have nothing to compare.
    if PIPELINE in measured and shipped and all(check.status == "skipped" for check in shipped):
        failures.append("nothing was compared: every output is empty or has a caveat")
    not_checked = _not_checked(manifest, measured, checks, executed)
    findings = [finding for check in checks for finding in check.findings]
    has_expectation = any(finding.name.startswith("expected ") for finding in findings)
    if plan.is_converted and not settings.saved_predictions and not has_expectation:
        not_checked.insert(0, _IMPORT_NOT_CHECKED)

    unexecuted = [
        name for name, graph in manifest.graphs.items() if graph.build.status != "fallback" and name not in executed
    ]
    # A pass needs the pipeline and at least one graph to have run on engines; all graphs may be fallbacks.
    is_executed = not unexecuted and PIPELINE in executed and len(executed) > 1
    if not is_executed and not failures and not _may_go_unexecuted(manifest, measured, unexecuted):
        failures.append(f"{', '.join(unexecuted) or PIPELINE}: not executed on {manifest.target.gpu}")
    on_engines = [check for check in checks if check.subject == PIPELINE and _ran_engines(check)]
    verdict: Verdict = "passed" if is_executed and all(map(_showed_something, on_engines)) else "partial"

    is_model_at_fault = any(check.role in _BLAME and check.status == "failed" for check in checks)
    frames = dict(plan.frames)
    if plan.quantization_frames:
        frames["quantize"] = plan.quantization_frames
    return Report(
        verdict="failed" if failures else verdict,
        model=manifest.model,
        precision=manifest.precision,
        target=manifest.target.name,
        failures=failures,
        suggestion=None if is_model_at_fault else suggest_yaml({manifest.precision: findings}),
        not_checked=not_checked,
        caveats=dict(gates.caveats),
        fallbacks=[
            f"{name}: PyTorch runs it in place of {backend}"
            for name, graph in plan.graphs.items()
            for backend in graph.fallback_backends
        ],
        notes=_notes(plan, manifest, measured),
        stages=[_summarize(name, manifest, executed, measured) for name in plan.stages],
        checks=checks,
        files=manifest.files,
        covers=manifest.identity(),
        provenance=manifest.provenance | {"frames": frames, "verification": settings.model_dump(mode="json")},
        sources=plan.sources,
    )


def _may_go_unexecuted(manifest: Manifest, measured: Mapping[str, Measurements], unexecuted: Sequence[str]) -> bool:
    """Whether there is a good reason that no engines ran the whole pipeline. The verdict is then `partial`."""
    statuses = {graph.build.status for graph in manifest.graphs.values()}
    is_a_bundle = PIPELINE not in measured and not unexecuted
    return manifest.target.is_portable or "needs_plugin" in statuses or statuses == {"fallback"} or is_a_bundle


def _showed_something(check: JudgedCheck) -> bool:
    """Whether predictions were compared, and the task had something to measure."""
    compared = [each for each in check.findings if each.kind != "metric"]
    is_idle = any(each.kind == "agreement" and each.status == "skipped" for each in compared)
    return not is_idle and any(each.status == "held" for each in compared)


def judge_check(check: Check, gates: Gates) -> JudgedCheck:
    findings = gates.judge(check)
    statuses = {finding.status for finding in findings}
    status: Status
    if check.error or "failed" in statuses:
        status = "failed"
    elif "held" in statuses:
        status = "held"
    else:
        status = "skipped"
    return JudgedCheck(
        **check.model_dump(include={"subject", "role", "ref", "test", "executed_by", "frames", "error", "metric"}),
        status=status,
        findings=findings,
    )


def _ran_engines(check: JudgedCheck) -> bool:
    return check.role is Role.BACKEND and check.test.startswith(Backend.TENSORRT) and not check.error


def _failures(checks: list[tuple[Check, JudgedCheck]], manifest: Manifest) -> list[str]:
    """The report's failures, with those that are the model's own fault first."""
    blamed, others = [], []
    for raw, check in checks:
        if check.status != "failed":
            continue
        problems = [check.error] if check.error else [str(each) for each in check.findings if each.status == "failed"]
        detail = "; ".join(filter(None, [*problems, raw.hint]))
        # A model that gives NaN, or does not repeat itself, differs from every backend. Listing them would mislead.
        if REFERENCE_IS_NAN in detail:
            return [f"{check.subject}: {_MODEL_IS_NAN}. {detail}"]
        if check.role is Role.REPEAT and not check.error:
            return [f"{check.subject}: {_BLAME[check.role]}. {detail}"]
        if check.role in _BLAME and not check.error:
            blamed.append(f"{check.subject}: {_BLAME[check.role]}. {detail}")
        else:
            others.append(f"{check.subject}, {check.test} against {check.ref}: {detail}")
    builds = [
        f"{name}: {graph.build.reason}" for name, graph in manifest.graphs.items() if graph.build.status == "failed"
    ]
    return [*blamed, *builds, *others]


def _not_checked(
    manifest: Manifest, measured: Mapping[str, Measurements], checks: list[JudgedCheck], executed: set[str]
) -> list[str]:
    items = []
    has_engines = any(graph.build.status == "built" for graph in manifest.graphs.values())
    if manifest.target.is_portable and has_engines and not executed:
        items.append("the engines were built but not executed: the target is portable (no GPU)")
    for name, graph in manifest.graphs.items():
        if graph.build.status == "needs_plugin":
            items.append(f"{name}: no engine was built. {graph.build.reason}")
        ran_accelerated = any(check.subject == name and check.role is Role.ACCELERATED for check in checks)
        if graph.accelerated and not ran_accelerated:
            items.append(f"{name}: its accelerated module was not executed")
    if PIPELINE not in measured:
        items.append("the whole pipeline on this machine, which needs the model's code")
    everywhere = set(measured.get(PIPELINE, Measurements()).not_run)
    for subject, measurements in measured.items():
        items += [text if text in everywhere else f"{subject}: {text}" for text in measurements.not_run]
    for check in checks:
        for finding in check.findings:
            is_whole_output = finding.name == finding.output
            if finding.status == "skipped" and is_whole_output:
                subject = f"{check.subject}, {check.test}" if finding.kind == "metric" else check.subject
                items.append(f"{subject}: {finding}")
    return list(dict.fromkeys(items))


def _notes(plan: Plan, manifest: Manifest, measured: Mapping[str, Measurements]) -> list[str]:
    notes = [*plan.notes, *plan.glue]
    for each in measured.values():
        for check in each.checks:
            notes += check.notes
        notes += each.notes
    for name, graph in manifest.graphs.items():
        audit = _audit(graph.graph.layers, measured.get(name, Measurements()).ran_in)
        notes += [f"{name}: {note}" for note in (*graph.graph.notes, *audit)]
        if graph.build.support_warning:
            notes.append(graph.build.support_warning)
        has_fp32 = graph.graph.precision == "fp32" or graph.graph.islands
        if has_fp32 and graph.build.status == "built" and manifest.target.uses_tf32:
            notes.append("TensorRT-RTX may compute fp32 layers in TF32. Products on coordinates are kept out of it")
    return list(dict.fromkeys(notes))


def _audit(layers: Sequence[PlacedLayer], ran_in: Mapping[str, str]) -> Iterator[str]:
    """Notes on how much of a graph is quantized, and on the layers that TensorRT ran in another precision."""
    quantized = [layer for layer in layers if not layer.reason]
    if layers:
        share = quantized_share(layers)
        yield f"{len(quantized)} of {len(layers)} layers are quantized, with {share:.1%} of the multiplications"
    if wider := [layer for layer in quantized if ran_in.get(layer.name, layer.precision) != layer.precision]:
        listed = ", ".join(f"{layer.name} ({ran_in[layer.name]})" for layer in wider)
        yield f"quantized, but TensorRT does NOT run them in {wider[0].precision}: {listed}"


def _summarize(name: str, manifest: Manifest, executed: set[str], measured: Mapping[str, Measurements]) -> StageSummary:
    if name not in manifest.graphs:
        return StageSummary(name=name, kind="torch")
    deployed = manifest.graphs[name]
    return StageSummary(
        name=name,
        kind="graph",
        engine="executed" if name in executed else deployed.build.status,
        accelerated=deployed.accelerated,
        **deployed.graph.model_dump(include={"precision", "rewrites", "islands", "layers"}),
        ran_in=measured.get(name, Measurements()).ran_in,
    )
