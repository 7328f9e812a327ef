# The engine itself is no `output`, because a graph that needs an absent plugin has only the record.
rule engine:
    input:
        plan=MODEL.plan,
        onnx=rules.precision.output.onnx,
        record=rules.precision.output.record,
    output:
        record=VARIANT.build_record("{stage}"),
    log:
        MODEL.log("engine-{precision}-{target}-{stage}"),
    resources:
        gpu=deployment.gpus,
        mem_mb=16000,
        runtime=120,
    params:
        settings=deployment.settings("engine"),
    message:
        "{wildcards.model}/{wildcards.precision}: building the engine of {wildcards.stage}"
    script:
        "../scripts/engine.py"


rule manifest:
    input:
        plan=MODEL.plan,
        graphs=for_each_graph(rules.precision.output.onnx, rules.engine.output.record),
    output:
        manifest=VARIANT.manifest,
    log:
        MODEL.log("manifest-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("manifest"),
    message:
        "{wildcards.model}/{wildcards.precision}: writing the manifest"
    script:
        "../scripts/manifest.py"
