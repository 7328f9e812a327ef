rule judge:
    input:
        plan=MODEL.plan,
        manifest=VARIANT.manifest,
        stages=for_each_graph(rules.verify_stage.output.checks),
        pipeline=VARIANT.pipeline_checks,
    output:
        report=VARIANT.report,
    log:
        MODEL.log("report-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("report"),
    message:
        "{wildcards.model}/{wildcards.precision}: judging the measurements"
    script:
        "../scripts/report.py"


# A rule of its own, because Snakemake deletes the outputs of a job that fails, and the report must stay.
rule gate:
    input:
        report=VARIANT.report,
        # Snakemake replaces a missing file in the middle of a chain only if a job that must run names it.
        steps=for_each_graph(
            *rules.export.output, *rules.precision.output, *rules.engine.output, *rules.verify_stage.output
        ),
        choices=search_if_auto,
        manifest=VARIANT.manifest,
        pipeline=VARIANT.pipeline_checks,
    output:
        gate=VARIANT.gate,
    log:
        MODEL.log("gate-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("gate"),
    message:
        "{wildcards.model}/{wildcards.precision}: gate"
    script:
        "../scripts/gate.py"


def reports_of(wildcards):
    return [variant.report for model, variant in deployment.variants() if model == wildcards.model]


rule page:
    input:
        plan=MODEL.plan,
        reports=reports_of,
    output:
        page=report(str(MODEL.page), category="Verification", labels={"model": "{model}"}),
    log:
        MODEL.log("page"),
    localrule: True
    resources:
        mem_mb=2000,
        runtime=5,
    params:
        settings=deployment.settings("page"),
    message:
        "{wildcards.model}: writing the page"
    script:
        "../scripts/page.py"
