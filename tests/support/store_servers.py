"""A real server for each kind of store, on free loopback ports.

with start("postgresql", tmp_path) as server:
    open_store(server.url, server.options)
    server.stop(); server.start()
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import redis
import sqlalchemy as sa

from tests.support.processes import (
    Process,
    accepts_connections,
    free_port,
    require_program,
    wait_until,
)
from tests.support.redis_server import RedisServer

PASSWORD = "s3cret-Passw0rd"


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def make_certificate(directory):
    """Return a self-signed certificate for 127.0.0.1, and its key."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    certificate, key = Path(directory, "certificate.pem"), Path(directory, "key.pem")
    _run(
        *(require_program("openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=test"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    return str(certificate), str(key)


class Server(Process):
    """A process that `start` waits for."""

    def __init__(self, command, directory, port, **popen_options):
        self.port = port
        self.options = {}
        super().__init__(command, Path(directory) / f"{port}.log", **popen_options)

    def start(self):
        super().start()
        self.wait_until(self.answers)
        return self

    def answers(self):
        return accepts_connections(self.port)


class Redis(RedisServer):
    """One server with a password, an ACL user, a TLS port and a unix socket."""

    def __init__(self, directory):
        self.options = {}
        self.certificate, key = make_certificate(directory)
        self.tls_port = free_port()
        # A socket's path must be shorter than a test's directory may be.
        self.socket = Path(tempfile.gettempdir(), f"celery-unique-{self.tls_port}.sock")
        super().__init__(
            directory,
            *("--unixsocket", self.socket, "--tls-port", self.tls_port),
            *("--tls-cert-file", self.certificate, "--tls-key-file", key),
            *("--tls-auth-clients", "no"),
            *("--user", "app", "on", f">{PASSWORD}/@", "~contract:*", "~unique*"),
            *("+eval", "+get", "+set", "+del", "+scan", "+mget", "+time", "+select"),
            password=PASSWORD,
        )
        self.urls = {
            "tls": f"rediss://:{PASSWORD}@127.0.0.1:{self.tls_port}/1"
            f"?ssl_cert_reqs=required&ssl_ca_certs={self.certificate}",
            "socket": f"redis+socket://:{PASSWORD}@{self.socket}?virtual_host=2",
            "acl": f"redis://app:{PASSWORD}%2F%40@127.0.0.1:{self.port}/3",
        }

    def kill(self):
        super().kill()
        self.socket.unlink(missing_ok=True)


class _Group(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self


class Sentinel(_Group):
    """A master, its replica and a Sentinel, with passwords. The URL lists a dead Sentinel first."""

    def __init__(self, directory):
        super().__init__()
        self.directory = Path(directory)
        self.port = free_port()
        ports = (free_port(), self.port)
        self.url = ";".join(f"sentinel://:{PASSWORD}@127.0.0.1:{port}/1" for port in ports)
        self.options = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD[::-1]}}

    def _start(self):
        self.master = self._redis()
        self.replica = self._redis("--replicaof", "127.0.0.1", self.master.port)
        wait_until(lambda: self.replica.client.info()["master_link_status"] == "up")
        configuration = self.directory / "sentinel.conf"
        configuration.write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {self.directory}\n"
            f"requirepass {PASSWORD[::-1]}\n"
            f"sentinel monitor main 127.0.0.1 {self.master.port} 1\n"
            f"sentinel auth-pass main {PASSWORD}\n"
            "sentinel down-after-milliseconds main 60000\n"
            "sentinel failover-timeout main 5000\n"
        )
        command = [require_program("redis-server"), configuration, "--sentinel"]
        self.enter_context(Server(command, self.directory, self.port))
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD[::-1])

    def kill_master(self):
        """Kill the master once its replica can take over, and wait until it has."""

        def replica_is_ready():
            return any(r["master-link-status"] == "ok" for r in self.client.sentinel_slaves("main"))

        wait_until(replica_is_ready)
        self.master.kill()
        # Only now, or a loaded machine could start a failover by itself.
        self.client.execute_command("SENTINEL", "SET", "main", "down-after-milliseconds", 1500)
        wait_until(lambda: self.client.sentinel_master("main")["port"] == self.replica.port)

    def _redis(self, *arguments):
        arguments += ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0)
        return self.enter_context(RedisServer(self.directory, *arguments, password=PASSWORD))


class Cluster(_Group):
    """Three primaries with a password."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.options = {}

    def _start(self):
        buses = [free_port() for _ in range(3)]
        self.nodes = [
            self.enter_context(
                RedisServer(
                    self.directory,
                    *("--cluster-enabled", "yes", "--cluster-port", bus),
                    password=PASSWORD,
                )
            )
            for bus in buses
        ]
        for n, node in enumerate(self.nodes):
            first, last = n * 16384 // 3, (n + 1) * 16384 // 3 - 1
            _cluster(node, "SET-CONFIG-EPOCH", n + 1)
            _cluster(node, "ADDSLOTSRANGE", first, last)
        for n, node in enumerate(self.nodes):
            _cluster(node, "MEET", "127.0.0.1", self.nodes[n - 1].port, buses[n - 1])
        wait_until(lambda: all(b"cluster_state:ok" in _cluster(n, "INFO") for n in self.nodes))
        self.url = ";".join(f"redis+cluster://:{PASSWORD}@127.0.0.1:{n.port}" for n in self.nodes)

    def move_key(self, key, between_steps=lambda: None):
        """Move a key's slot to the next node, in the steps of `redis-cli --cluster reshard`."""
        slot = _cluster(self.nodes[0], "KEYSLOT", key)
        [port] = [r[2][1] for r in _cluster(self.nodes[0], "SLOTS") if r[0] <= slot <= r[1]]
        index = [node.port for node in self.nodes].index(port)
        source, target, other = (self.nodes[(index + n) % 3] for n in range(3))
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", _cluster(target, "MYID"))
        between_steps()
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 100):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 30_000, auth=PASSWORD)
        between_steps()
        for node in (target, source, other):
            _cluster(node, "SETSLOT", slot, "NODE", _cluster(target, "MYID"))
        between_steps()


def _cluster(node, *words):
    reply = node.client.execute_command("CLUSTER", *words)
    return reply.encode() if isinstance(reply, str) else reply


class _Database(Server):
    """A server with its data where an unprivileged user can reach it, as neither runs as root."""

    def __init__(self):
        self.data = Path(tempfile.mkdtemp(prefix="celery-unique-"))
        self.as_user = {"cwd": self.data}
        if os.geteuid() == 0:
            shutil.chown(self.data, "nobody")
            self.as_user["user"] = "nobody"

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self.data, ignore_errors=True)

    def answers(self):
        engine = sa.create_engine(self.url.removeprefix("db+"), poolclass=sa.NullPool)
        with contextlib.suppress(sa.exc.OperationalError), engine.connect():
            return True
        return False


class PostgreSQL(_Database):
    def __init__(self, directory, durable=False):
        places = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb, postgres = (require_program(name, *places) for name in ("initdb", "postgres"))
        super().__init__()
        (self.data / "password").write_text(PASSWORD)
        (self.data / "password").chmod(0o644)
        _run(
            *(initdb, "-D", "db", "-U", "app", "--pwfile", "password", "-A", "scram-sha-256"),
            *("--no-sync", "--no-locale", "-E", "UTF8"),
            **self.as_user,
        )
        port = free_port()
        self.url = f"db+postgresql+psycopg://app:{PASSWORD}@127.0.0.1:{port}/postgres"
        command = [postgres, "-D", self.data / "db", "-h", "127.0.0.1", "-p", port, "-k", ""]
        command += [] if durable else ["-F"]
        Server.__init__(self, command, directory, port, **self.as_user)

    def stop(self):
        # SIGTERM would wait for every client to leave.
        self.send_signal(signal.SIGINT)
        self.wait()

    def kill(self):
        # Killed outright, it leaves its shared memory behind.
        if self.running:
            self.thaw()
            self.send_signal(signal.SIGQUIT)
            self.wait()


class MariaDB(_Database):
    def __init__(self, directory, durable=False):
        install, mariadbd = map(require_program, ("mariadb-install-db", "mariadbd"))
        super().__init__()
        common = ["--no-defaults", f"--datadir={self.data}/db", f"--tmpdir={self.data}"]
        common += ["--innodb-log-file-size=8M", f"--innodb-flush-log-at-trx-commit={durable:d}"]
        _run(install, *common, "--skip-test-db", "--skip-name-resolve", **self.as_user)
        setup = self.data / "setup.sql"
        setup.write_text(
            "CREATE DATABASE IF NOT EXISTS app;\n"
            f"GRANT ALL ON *.* TO app@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )
        setup.chmod(0o644)
        port = free_port()
        self.url = f"db+mysql+pymysql://app:{PASSWORD}@127.0.0.1:{port}/app"
        command = [mariadbd, *common, "--bind-address=127.0.0.1", f"--port={port}"]
        command += [f"--socket={self.data}/socket", f"--init-file={setup}", "--skip-name-resolve"]
        Server.__init__(self, command, directory, port, **self.as_user)


class Memcached(Server):
    def __init__(self, directory, *arguments):
        port = free_port()
        self.url = f"cache+memcached://127.0.0.1:{port}/"
        command = [require_program("memcached"), "-l", "127.0.0.1", "-p", port, "-U", 0, "-t", 2]
        user = ["-u", "root"] if os.geteuid() == 0 else []
        super().__init__([*command, *user, *arguments], directory, port)


class DynamoDB(Server):
    """moto, one request at a time: its conditional writes are not atomic under threads."""

    def __init__(self, directory):
        port = free_port()
        self.url = f"dynamodb://testing:{PASSWORD}@127.0.0.1:{port}/records"
        code = (
            "from moto.server import create_backend_app\n"
            "from werkzeug.serving import run_simple\n"
            f"run_simple('127.0.0.1', {port}, create_backend_app('dynamodb'), threaded=False)"
        )
        super().__init__([sys.executable, "-c", code], directory, port)
        self.options = {"timeout": 30}


def _serverless(url, **options):
    return lambda directory: contextlib.nullcontext(
        SimpleNamespace(url=url.format(directory), options=options)
    )


# Waits for a lock are long where racing tests share a loaded machine.
_KINDS = {
    "memory": _serverless("memory://{}"),
    "file": _serverless("file://{}/records", timeout=30),
    "sqlite": _serverless("db+sqlite:///{}/records.db", timeout=30),
    "redis": Redis,
    "sentinel": Sentinel,
    "cluster": Cluster,
    "postgresql": PostgreSQL,
    "mariadb": MariaDB,
    "memcached": Memcached,
    "dynamodb": DynamoDB,
}
KINDS = list(_KINDS)


def start(kind, directory, **options):
    """Return a context manager for a server, which has a store's `url` and `options`."""
    return _KINDS[kind](directory, **options)
