"""What a workflow script hands to the process that runs its job."""

from typing import Any, NamedTuple

_LARGE_BYTES = 64 << 20
_FROM_THE_END = 2  # os.SEEK_END
SERVER_VARIABLE = "STAGECAST_JOB_SERVER"
WILL_TRACE = "will trace"  # a message to the server: some graph is about to be exported
# The "site" is what jobs must know of this machine and this run, such as the store's path. It changes no result.
SITE_KEY = "stagecast_site"  # where it lies in Snakemake's `config`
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
        """`snakemake` is the object that Snakemake gives a script."""
        return cls(
            step=step,
            wildcards=dict(snakemake.wildcards.items()),
            settings=snakemake.params.settings,
            inputs=_paths_by_name(snakemake.input),
            outputs=_paths_by_name(snakemake.output),
            log=str(snakemake.log[0]),
            site=snakemake.config[SITE_KEY],
        )


def is_large(weights_file: str) -> bool:
    """Whether a graph or a file of weights is so large that its jobs should save memory rather than time."""
    with open(weights_file, "rb") as stream:  # noqa: PTH123  (every job would wait for pathlib's import)
        return stream.seek(0, _FROM_THE_END) > _LARGE_BYTES


def _paths_by_name(files: Any) -> dict[str, list[str]]:
    paths = {}
    for name, given in files.items():
        listed = [given] if isinstance(given, str) else given
        paths[name] = [str(path) for path in listed]
    return paths
