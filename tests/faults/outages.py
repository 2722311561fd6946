"""The ways in which a Redis server stops serving. Each is a context manager over a server."""

import contextlib
import socket


@contextlib.contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextlib.contextmanager
def restarted_empty(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


@contextlib.contextmanager
def frozen(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


@contextlib.contextmanager
def read_only(server):
    with socket.socket() as absent_master:
        absent_master.bind(("127.0.0.1", 0))
        server.client.replicaof(*absent_master.getsockname())
        try:
            yield
        finally:
            server.client.replicaof("NO", "ONE")


@contextlib.contextmanager
def out_of_memory(server):
    server.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        server.client.config_set("maxmemory", 0)


ALL = [stopped, restarted_empty, frozen, read_only, out_of_memory]
