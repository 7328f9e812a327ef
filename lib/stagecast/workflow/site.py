"""What jobs need to know of the machine. It changes no result, so it is no rerun trigger."""

from dataclasses import dataclass

SITE_KEY = "stagecast_site"  # in Snakemake's `config`, which reaches every script
ERROR_MARK = "error: "  # starts a failed job's message in its log


@dataclass(frozen=True)
class Site:
    store: str
    cards: list[str]  # as CUDA_VISIBLE_DEVICES names them
    jobs_per_gpu: int
