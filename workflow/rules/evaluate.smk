def part_in_words(wildcards):
    number, count = wildcards.shard.split("of")
    return "" if count == "1" else f", part {number} of {count}"


rule score_frames:
    input:
        when_stale("score_frames"),
        model=result(WORK.whole_model),
        graphs=for_each_graph(rules.precision.output.record),
        builds=for_each_graph(rules.engine.output.record),
        tunings=tuning_if_asked,
        choices=search_if_auto,
    output:
        scores=DRAFT.scores("{shard}"),
    log:
        WORK.log("score_frames-{precision}-{target}-{shard}"),
    wildcard_constraints:
        shard=r"\d+of\d+",
    threads: step_threads
    resources:
        gpu=deployment.gpus,
        gpu_model=deployment.gpu_model,
        mem_mb=16000,
        runtime=240,
    params:
        settings=deployment.settings("score_frames"),
        part=part_in_words,
    message:
        "{wildcards.model}/{wildcards.precision}: evaluating{params.part}"
    script:
        "../scripts/score_frames.py"


def scores_of_shards(wildcards):
    wait_for_plan(wildcards.model)
    shards = deployment.evaluation_shards(wildcards, on_cluster=workflow.non_local_exec or workflow.remote_exec)
    return [result(DRAFT.scores(shard))(wildcards) for shard in shards]


rule measure_metric:
    input:
        when_stale("measure_metric"),
        model=result(WORK.whole_model),
        scores=scores_of_shards,
    output:
        checks=DRAFT.evaluation_checks,
    log:
        WORK.log("measure_metric-{precision}-{target}"),
    resources:
        mem_mb=8000,
        runtime=60,
    params:
        settings=deployment.settings("measure_metric"),
    message:
        "{wildcards.model}/{wildcards.precision}: computing the metric"
    script:
        "../scripts/measure_metric.py"


rule judge_evaluation:
    input:
        when_stale("judge_evaluation"),
        manifest=result(VARIANT.manifest),
        checks=result(DRAFT.evaluation_checks),
    output:
        evaluation=update(VARIANT.evaluation),
    log:
        WORK.log("judge_evaluation-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("judge_evaluation"),
    message:
        "{wildcards.model}/{wildcards.precision}: judging the metric"
    script:
        "../scripts/judge_evaluation.py"


rule evaluation_gate:
    input:
        when_stale("evaluation_gate"),
        evaluation=result(VARIANT.evaluation),
    output:
        gate=DRAFT.evaluation_gate,
    log:
        WORK.log("evaluation_gate-{precision}-{target}"),
    localrule: True
    resources:
        mem_mb=1000,
        runtime=5,
    params:
        settings=deployment.settings("evaluation_gate"),
    message:
        "{wildcards.model}/{wildcards.precision}: gate of the metric"
    script:
        "../scripts/evaluation_gate.py"
