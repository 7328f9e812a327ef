from stagecast.runtime.current_verdict import has_failed


def gates_before_bundling(wildcards):
    """The evaluation counts where this run makes one, and where the last one failed."""
    evaluation = VariantPaths.of(wildcards.model, wildcards.precision, wildcards.target).evaluation
    is_asked_for = rules.evaluate.rule.name in workflow.dag_settings.targets
    gates = [DRAFT.gate]
    if is_asked_for or has_failed(evaluation):
        gates.append(DRAFT.evaluation_gate)
    return [result(gate)(wildcards) for gate in gates]


rule write_bundle:
    input:
        when_stale("write_bundle"),
        plan=result(WORK.plan),
        model=result(WORK.whole_model),
        manifest=result(VARIANT.manifest),
        report=result(VARIANT.report),
        frames=for_each_graph(WORK.frames("verify", "{stage}")),
        gates=gates_before_bundling,
    output:
        description=update(VARIANT.bundle / "bundle.json"),
    log:
        WORK.log("write_bundle-{precision}-{target}"),
    threads: step_threads
    resources:
        mem_mb=16000,
        runtime=30,
    params:
        settings=deployment.settings("write_bundle"),
    message:
        "{wildcards.model}/{wildcards.precision}: bundling"
    script:
        "../scripts/write_bundle.py"
