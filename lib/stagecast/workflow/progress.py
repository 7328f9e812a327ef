"""A logger plugin for Snakemake: one live line on a terminal, and one line a step anywhere else.

Snakemake's whole output is still in .snakemake/log/.
"""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake.logging import logger
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent
from snakemake_interface_logger_plugins.settings import LogHandlerSettingsBase

from stagecast.errors import StagecastError
from stagecast.report.display import display_for
from stagecast.workflow.job_log import warnings_in

NAME = "stagecast"
# These take an instant, since they only write down what other jobs found. The closing text explains their failures.
_UNLISTED_RULES = ("verdict", "gate", "judge_evaluation", "evaluation_gate", "page", "overview")
# Whatever is not known to be routine is shown, such as what a cluster's executor says.
_ROUTINE = (
    "Assuming unrestricted shared filesystem",
    "At least one job did not complete",
    "Building DAG of jobs",
    "Cannot restore",  # a failed job's output that did not exist before it
    "Complete log",
    "DAG of jobs will be updated",
    "Elapsed time",
    "Exiting because a job execution failed",
    "host: ",
    "Job failed, going on with independent jobs",
    "Select jobs to execute",
    "Touching output file",
    "Updating checkpoint dependencies",
    "Using shell",
    "Waiting for more resources",
)


@dataclass
class LogHandlerSettings(LogHandlerSettingsBase):
    closing_file: str = field(
        default="", metadata={"help": "Append the results and errors to this file, and show only the progress."}
    )


def show_closing(text: str) -> None:
    """Send the text through Snakemake's logger, so that it comes after the messages that are still queued there."""
    logger.info(text, extra={"closing": text})


class LogHandler(LogHandlerBase):
    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False
    settings: LogHandlerSettings

    def __post_init__(self) -> None:
        self._display = display_for(sys.stderr)
        self._running: dict[int, dict[str, Any]] = {}
        self._warnings: set[str] = set()
        logger.addFilter(_note_own_error)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._show(record)
        except Exception:  # it would end the thread that hands over every later message
            self.handleError(record)

    def _show(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        event = fields.get("event")
        if "closing" in fields:
            self._close_with(fields["closing"])
        elif event == LogEvent.JOB_INFO:
            self._start(fields)
        elif event == LogEvent.JOB_FINISHED:
            self._end(fields["job_id"])
        elif event == LogEvent.JOB_ERROR:
            self._fail(fields)
        elif event == LogEvent.PROGRESS:
            self._display.count(fields["done"], fields["total"])
        elif event == LogEvent.ERROR:
            self._explain(record.getMessage())
        elif event is None and not record.getMessage().startswith(_ROUTINE):
            self._display.say(record.getMessage())

    def close(self) -> None:
        self._display.close()
        logger.removeFilter(_note_own_error)
        super().close()

    def _start(self, job: dict[str, Any]) -> None:
        if job["rule_msg"] and job["rule_name"] not in _UNLISTED_RULES:
            self._running[job["jobid"]] = job
            wildcards = job["wildcards"]
            step = (job["rule_name"], wildcards.get("model"), wildcards.get("precision"))
            self._display.start(job["rule_msg"], step)

    def _end(self, job_id: int) -> dict[str, Any] | None:
        """Returns the job, if it was being shown."""
        job = self._running.pop(job_id, None)
        if job:
            self._display.end(job["rule_msg"])
            for log in job["log"]:
                self._show_new_warnings(Path(log))
        return job

    def _show_new_warnings(self, log: Path) -> None:
        for warning in warnings_in(log):
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._display.say(warning)

    def _fail(self, failure: dict[str, Any]) -> None:
        if job := self._end(failure["jobid"]):
            self._display.say(f"failed: {job['rule_msg']}")
            # A cluster's executor gives a reason here, such as a time limit. Such a job may have left no record.
            if reason := failure["rule_msg"]:
                self._display.say(f"  {reason.strip()} See {', '.join(failure['log'])}")

    def _explain(self, message: str) -> None:
        # A script's exit status adds nothing to the error in its job's record.
        is_exit_status = message.startswith("RuleException:\nCalledProcessError")
        if is_exit_status or message.removeprefix("WorkflowError:\n").startswith(_ROUTINE):
            return
        if message.startswith("LockException"):
            message += "\nIf no other run is active here: stagecast run --unlock"
        self._close_with(message)

    def _close_with(self, text: str) -> None:
        if self.settings.closing_file:
            with Path(self.settings.closing_file).open("a", encoding="utf-8") as stream:
                print(text, file=stream)
        else:
            self._display.say(text)


def _note_own_error(record: logging.LogRecord) -> bool:
    """Attach stagecast's own message to an error that Snakemake has wrapped in a traceback of the Snakefile.

    This is a filter because handlers run on another thread, where the exception can no longer be seen.
    """
    error = sys.exc_info()[1] if vars(record).get("event") == LogEvent.ERROR else None
    while error and not isinstance(error, StagecastError):
        error = error.__context__
    if error:
        record.closing = f"error: {error}"
    return True
