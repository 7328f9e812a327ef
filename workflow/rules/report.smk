# With `update`, Snakemake leaves a published file in place until the job replaces it.
rule verdict:
    input:
        when_stale("verdict"),
        plan=result(WORK.plan),
        model=result(WORK.whole_model),
        graphs=for_each_graph(rules.precision.output.record),
        builds=for_each_graph(rules.engine.output.record),
        tunings=tuning_if_asked,
        export_checks=for_each_graph(rules.verify_export.output.checks),
        stage_checks=for_each_graph(rules.verify_stage.output.checks),
        pipeline_checks=result(rules.verify_pipeline.output.checks),
    output:
        manifest=update(VARIANT.manifest),
        report=update(VARIANT.report),
    log:
        WORK.log("verdict-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("verdict"),
    message:
        "{wildcards.model}/{wildcards.precision}: judging the measurements"
    script:
        "../scripts/verdict.py"


rule gate:
    input:
        when_stale("gate"),
        report=result(VARIANT.report),
    output:
        gate=DRAFT.gate,
    log:
        WORK.log("gate-{precision}-{target}"),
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


def for_each_precision(pattern):
    def paths(wildcards):
        wait_for_plan(wildcards.model)
        model = deployment.models[wildcards.model]
        files = [str(pattern).format(**model.wildcards(each)) for each in model.config.precisions]
        return ignoring_dates(model.name, files)

    return paths


rule page:
    input:
        when_stale("page"),
        reports=for_each_precision(VARIANT.report),
        pipeline_checks=for_each_precision(DRAFT.pipeline_checks),
    output:
        page=report(update(str(ModelPaths("{model}").page)), category="Verification", labels={"model": "{model}"}),
    log:
        WORK.log("page"),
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


# The handlers write the overview, whatever has failed. But Snakemake calls none when it has nothing to do.
rule overview:
    output:
        touch(".stagecast/overview"),
    localrule: True
    message:
        "writing the overview"
