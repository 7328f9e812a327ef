import gc
import importlib
import sys
import threading

from stagecast.hashing import remember_hashes
from stagecast.workflow import progress
from stagecast.workflow.paths import HASH_MEMO
from stagecast.workflow.request import SHOWS_PROGRESS, SITE_KEY

trackers = []
shows_progress = progress.NAME in workflow.output_settings.log_handler_settings
config[SITE_KEY][SHOWS_PROGRESS] = shows_progress


def start_run():
    steps = {job.rule.name for job in workflow.dag.needrun_jobs() if job.rule.script}
    if workflow.non_local_exec:
        server.stop()
    else:
        server.serve(steps, will_trace="export" in steps or deployment.has_new_code())
    remember_hashes(HASH_MEMO)
    # This module imports pandas. Loading it in the background spares the end of the run that wait.
    threading.Thread(target=importlib.import_module, args=["stagecast.workflow.closing"]).start()
    if settings := deployment.project.settings.mlflow:
        from stagecast.workflow.tracking import Tracker

        trackers.append(Tracker(deployment, settings))


def end_run(is_complete):
    from stagecast.workflow.closing import Outcome, closing_text, write_overview

    outcome = Outcome.of(deployment)
    remember_hashes(HASH_MEMO)
    text = closing_text(deployment, outcome)
    if shows_progress:
        progress.show_closing(text)
    else:
        print(text, file=sys.stderr)
    for tracker in trackers:
        tracker.finish(outcome, is_complete)
    with plain_errors():
        write_overview(deployment, outcome)
    hasten_exit()


def hasten_exit():
    # The scheduler leaves timers that would wake it, and Python waits a second for them.
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()
    gc.freeze()  # or Python would search every object for cycles once more


onstart:
    start_run()


onsuccess:
    end_run(is_complete=True)


onerror:
    end_run(is_complete=False)
