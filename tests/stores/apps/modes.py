"""One task for each mode."""

from celery_unique import UniqueTask
from tests.support.app import make_app, recorded_run, wait_at

app = make_app()


def _task(name, **options):
    @app.task(base=UniqueTask, name=name, **options)
    def task(item, text=None):
        with recorded_run():
            wait_at(item)
            return text

    return task


until_finished = _task("until_finished")
until_processing = _task("until_processing", unique_until="processing")
cooled = _task("cooled", unique_cooldown=600)
in_turn = _task("in_turn", duplicates="wait", unique_id="item")
in_pairs = _task("in_pairs", duplicates="wait", unique_id="item", max_running=2)
debounced = _task("debounced", debounce_for=600, debounce_id="item")


@app.task(base=UniqueTask, name="retried", bind=True)
def retried(self, item):
    with recorded_run():
        if not self.request.retries:
            raise self.retry(countdown=0)
        wait_at(item)
        raise LookupError(item)
