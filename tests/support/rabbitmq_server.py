"""A real RabbitMQ, with its port mapper and Erlang distribution on loopback too.

with rabbitmq_server(tmp_path) as url: ...
"""

import contextlib
from pathlib import Path

from tests.support.processes import Process, accepts_connections, free_port, require_program


@contextlib.contextmanager
def rabbitmq_server(directory):
    # Debian's own wrapper, on the PATH, would switch to the system's user and folders.
    program = require_program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
    directory = Path(directory)
    port, mapper_port = free_port(), free_port()
    (directory / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
    )
    (directory / "plugins").write_text("[].")
    (directory / "env.conf").touch()
    env = {
        "HOME": str(directory),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(mapper_port),
        "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        # One scheduler that does not spin leaves the cores to the workers.
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none",
        "RABBITMQ_NODENAME": f"test{port}@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONF_ENV_FILE": str(directory / "env.conf"),
        "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(directory / "data"),
        "RABBITMQ_LOG_BASE": str(directory / "logs"),
        "RABBITMQ_LOGS": "-",
    }
    with Process([require_program("epmd")], directory / "epmd.log", env=env) as mapper:
        mapper.wait_until(lambda: accepts_connections(mapper_port))
        with Process([program], directory / "rabbitmq.log", env=env, cwd=directory) as server:
            server.wait_for_log("Server startup complete", timeout=150)
            yield f"amqp://guest:guest@127.0.0.1:{port}//"
