# A job runs if stagecast finds it stale by content. Snakemake's own triggers go by dates, and by what it remembers in
# .snakemake/. The profiles switch them off, but for the dates, which `result` takes care of.

from snakemake.settings.enums import RerunTrigger

forced = set()


def when_stale(step):
    """An input that names no file. It has Snakemake run the job if its record does not hold."""

    def force(wildcards):
        if step != "plan":
            graphs_of(wildcards.model)
        if workflow.is_main_process:
            outputs = {str(path).format(**wildcards) for path in getattr(rules, step).output}
            workflow.dag.forcefiles -= outputs & forced
            if deployment.currency(wildcards.model).causes(step, dict(wildcards.items())):
                forced.update(outputs)
                workflow.dag.forcefiles |= outputs
        return []

    return force


def undated(model, paths):
    """The date of a file that is current does not count.

    Snakemake looks at nothing behind an ancient file whose job runs. So where it may run jobs for reasons of its
    own, no file is marked, and a job too many costs only a look into the store.
    """
    asked = workflow.dag_settings
    has_reasons = asked.forcerun or asked.forceall or asked.forcetargets or asked.force_incomplete
    if has_reasons or asked.rerun_triggers != {RerunTrigger.MTIME} or not workflow.is_main_process:
        return paths
    return [ancient(path) if deployment.currency(model).is_current(path) else path for path in paths]


def result(pattern):
    """A file that another job writes. Which jobs there are is known only once the model has been planned."""

    def path(wildcards):
        graphs_of(wildcards.model)
        return undated(wildcards.model, [str(pattern).format(**wildcards)])[0]

    return path


def for_each_graph(pattern):
    def paths(wildcards):
        return undated(wildcards.model, expand(str(pattern), stage=graphs_of(wildcards.model), **wildcards))

    return paths
