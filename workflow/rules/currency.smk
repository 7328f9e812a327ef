# A job runs if stagecast finds it stale by content. Snakemake's own triggers go by dates, and by what it remembers in
# .snakemake/. The profiles switch off all but the dates, and `result` has it ignore those.

from snakemake.settings.enums import RerunTrigger

forced = set()  # the outputs that this file has forced, as opposed to the user with --forcerun


def set_forced(outputs, is_stale):
    """Have Snakemake make these files again, or withdraw that.

    It has no public way to force a job while it builds the DAG, so this is the one place that changes its own set.
    """
    workflow.dag.forcefiles -= outputs & forced
    if is_stale:
        forced.update(outputs)
        workflow.dag.forcefiles |= outputs


def when_stale(step):
    """An input function that names no file. It has Snakemake run a job of the rule `step` if that job is stale."""

    def force(wildcards):
        if step != "plan":
            wait_for_plan(wildcards.model)
        if workflow.is_main_process:
            outputs = {str(path).format(**wildcards) for path in getattr(rules, step).output}
            causes = deployment.currency(wildcards.model).causes(step, dict(wildcards.items()))
            set_forced(outputs, is_stale=bool(causes))
        return []

    return force


def ignoring_dates(model, paths):
    """Mark the current files among `paths` as `ancient`, so that their dates cause no job to run.

    Snakemake does not rerun the jobs after an ancient file, even if it makes that file again. So where it may run
    jobs for reasons of its own, no file is marked. A job too many costs only a look into the store.
    """
    asked = workflow.dag_settings
    is_forcing = asked.forcerun or asked.forceall or asked.forcetargets or asked.force_incomplete
    has_own_triggers = asked.rerun_triggers != {RerunTrigger.MTIME}
    if is_forcing or has_own_triggers or not workflow.is_main_process:
        return paths
    return [ancient(path) if deployment.currency(model).is_current(path) else path for path in paths]


def result(pattern):
    """An input function for a file that another job writes. `pattern` is its path, with the rule's wildcards."""

    def path(wildcards):
        wait_for_plan(wildcards.model)
        return ignoring_dates(wildcards.model, [str(pattern).format(**wildcards)])[0]

    return path


def for_each_graph(pattern):
    """Like `result`, with one file for each of the model's graphs in place of {stage}."""

    def paths(wildcards):
        files = expand(str(pattern), stage=graphs_of(wildcards.model), **wildcards)
        return ignoring_dates(wildcards.model, files)

    return paths
