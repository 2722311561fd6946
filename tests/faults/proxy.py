"""A loopback proxy to a Redis server that can lose the reply to a write."""

import contextlib
import socket
import socketserver
import threading


class LossyProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        self.target_port = target_port
        self.lose(lambda request: False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def lose(self, matches, hang_up=False):
        """Pass on the next request that `matches`; then say nothing, or close the connection."""
        self.matches, self.hang_up, self.lost = matches, hang_up, False


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        target = ("127.0.0.1", proxy.target_port)
        with contextlib.suppress(OSError), socket.create_connection(target) as server:
            # The store sends one small command at a time, and waits for its reply.
            while request := client.recv(65536):
                server.sendall(request)
                reply = server.recv(65536)
                if proxy.lost or not proxy.matches(request):
                    client.sendall(reply)
                    continue
                proxy.lost = True
                if proxy.hang_up:
                    return
