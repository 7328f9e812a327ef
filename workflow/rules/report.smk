rule report:
    localrule: True
    input:
        plan=MODEL.plan,
        manifest=VARIANT.manifest,
        stages=for_each_graph(rules.verify_stage.output.checks),
        pipeline=VARIANT.pipeline_checks,
    output:
        report=VARIANT.report,
    log:
        MODEL.log("report-{precision}-{target}"),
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
    localrule: True
    input:
        report=VARIANT.report,
    output:
        gate=VARIANT.gate,
    log:
        MODEL.log("gate-{precision}-{target}"),
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("gate"),
    message:
        "{wildcards.model}/{wildcards.precision}: gate"
    script:
        "../scripts/gate.py"


