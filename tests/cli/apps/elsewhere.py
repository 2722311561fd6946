"""Tasks that only autodiscovery finds, in stores of their own."""

from tests.support.app import make_app

app = make_app("elsewhere")
app.autodiscover_tasks(["tests.cli.apps"], related_name="discovered")
