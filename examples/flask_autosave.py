"""An editor sends every keystroke, and only the last of a burst is written. With Redis running:

    celery -A flask_autosave.celery worker
    flask --app flask_autosave run
    curl -X PUT -H "Content-Type: text/plain" -d "Hello" localhost:5000/documents/1
    curl localhost:5000/documents/1

Run these from this folder. `REDIS_URL` and `DOCUMENTS` override the defaults below.
"""

import os
import tempfile
from pathlib import Path

from celery import Celery, Task
from flask import Flask, current_app, request, send_from_directory

from celery_unique import UniqueTask

app = Flask(__name__)
app.config["DOCUMENTS"] = os.environ.get("DOCUMENTS", Path(tempfile.gettempdir(), "autosave"))


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with app.app_context():
            return self.run(*args, **kwargs)


class UniqueFlaskTask(UniqueTask, FlaskTask):
    pass


celery = Celery(
    "flask_autosave",
    broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"),
    task_cls=FlaskTask,
)
celery.conf.task_default_queue = "example-autosave"


# Written after 2 seconds of quiet, and every 30 seconds while the typing goes on.
@celery.task(base=UniqueFlaskTask, debounce_for=2, max_wait=30, debounce_id="doc_id")
def save(doc_id, text):
    folder = Path(current_app.config["DOCUMENTS"])
    folder.mkdir(exist_ok=True)
    (folder / f"{doc_id}.txt").write_text(text, encoding="utf-8")
    print(f"Saved document {doc_id}")


@app.put("/documents/<int:doc_id>")
def edit(doc_id):
    save.delay(doc_id, request.get_data(as_text=True))
    return "", 202


@app.get("/documents/<int:doc_id>")
def read(doc_id):
    return send_from_directory(app.config["DOCUMENTS"], f"{doc_id}.txt")
