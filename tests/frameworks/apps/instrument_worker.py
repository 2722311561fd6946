"""Given to a worker as `--include`."""

from tests.frameworks.apps.instrumented import instrument

instrument()
