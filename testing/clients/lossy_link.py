"""A network that loses one response."""

import contextlib
import socket
import threading


class LossyLink:
    """Passes requests on to an address, and loses the first response."""

    def __init__(self, address):
        host, port = address.split(":")
        self.target, self.lost = (host, int(port)), []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        for loses in (True, False):
            near = self.listener.accept()[0]
            far = socket.create_connection(self.target)
            for ends in [(near, far, False), (far, near, loses)]:
                threading.Thread(target=self.copy, args=ends, daemon=True).start()
        self.listener.close()

    def copy(self, source, sink, loses):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if loses:
                    self.lost.append(data)
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
