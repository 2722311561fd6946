"""Put a local server further away: `python proxy.py LISTEN_PORT SERVER_PORT SECONDS`."""

import contextlib
import socket
import sys
import threading
import time


def relay(source, target, delay):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
            target.sendall(data)
        # Not `close`: the other direction's thread would read whichever socket got the number next.
        target.shutdown(socket.SHUT_WR)


def serve(listen_port, server_port, delay):
    listener = socket.create_server(("127.0.0.1", listen_port))
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", server_port))
        for source, target, wait in ((client, server, delay), (server, client, 0)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=relay, args=(source, target, wait), daemon=True).start()


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
