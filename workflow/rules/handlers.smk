trackers = []


def start_run():
    if settings := deployment.project.settings.mlflow:
        from stagecast.workflow.tracking import Tracker

        trackers.append(Tracker(deployment, settings))


def end_run(is_complete):
    from stagecast.workflow.closing import close, job_errors

    print(close(deployment), file=sys.stderr)
    for tracker in trackers:
        tracker.finish(job_errors(deployment), is_complete)


onstart:
    start_run()


onsuccess:
    end_run(is_complete=True)


onerror:
    end_run(is_complete=False)
