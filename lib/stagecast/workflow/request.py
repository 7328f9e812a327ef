"""What a workflow script hands to the process that runs its job."""

from typing import Any, NamedTuple

LARGE_GRAPH_BYTES = 64 << 20  # from here on a job saves memory sooner than time
SERVER_VARIABLE = "STAGECAST_JOB_SERVER"
WILL_TRACE = "will trace"  # a message to the server: some graph is about to be exported
SITE_KEY = "stagecast_site"  # in Snakemake's `config`: what jobs must know of the machine, and changes no result
SHOWS_PROGRESS = "shows_progress"  # in the site: stagecast's logger has the terminal, so jobs print to their logs


class Request(NamedTuple):
    step: str
    wildcards: dict[str, str]
    settings: str  # as JSON
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    log: str
    site: dict[str, Any]
    is_trial: bool = False  # planning asked for it, and will deal with a failure

    @classmethod
    def of(cls, snakemake: Any, step: str) -> "Request":
        def named(files: Any) -> dict[str, list[str]]:
            return {
                name: [str(each)] if isinstance(each, str) else list(map(str, each)) for name, each in files.items()
            }

        wildcards, settings = dict(snakemake.wildcards.items()), snakemake.params.settings
        inputs, outputs = named(snakemake.input), named(snakemake.output)
        return cls(step, wildcards, settings, inputs, outputs, str(snakemake.log[0]), snakemake.config[SITE_KEY])
