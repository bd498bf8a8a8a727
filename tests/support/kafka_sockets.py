"""Loopback servers that speak in Kafka's frames: the base of the fake broker, and a proxy."""

import contextlib
import socket
import threading

PRODUCE = 0


def read_frame(stream):
    """The next frame without its length, or None at the end."""
    with contextlib.suppress(OSError):
        if len(prefix := stream.read(4)) == 4:
            frame = stream.read(size := int.from_bytes(prefix))
            return frame if len(frame) == size else None
    return None


def framed(data):
    return len(data).to_bytes(4) + data


class Server:
    """Calls `serve(socket)` on a thread per connection. While down, it still owns its port."""

    def __init__(self, serve):
        self._serve = serve
        self._sockets = []
        self.port = 0
        self._reservation = self._bind()
        self.port = self._reservation.getsockname()[1]
        self.connections = 0
        self.up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.down()
        self._reservation.close()

    def up(self):
        listener = self._bind()
        listener.listen()
        self._sockets = [listener]
        threading.Thread(target=self._accept, args=(listener, self._sockets), daemon=True).start()

    def down(self):
        for sock in self._sockets:  # the listener is first, and the list may grow until it stops
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._sockets.clear()

    def _bind(self):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock.bind(("127.0.0.1", self.port))
        return sock

    def _accept(self, listener, sockets):
        with listener, contextlib.suppress(OSError):
            while True:
                peer = listener.accept()[0]
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sockets.append(peer)
                self.connections += 1
                threading.Thread(target=self._run, args=(peer,), daemon=True).start()

    def _run(self, peer):
        with peer, contextlib.suppress(OSError):
            try:
                self._serve(peer)
            finally:
                peer.shutdown(socket.SHUT_RDWR)  # a forked child may hold a copy


class Proxy(Server):
    """Passes requests to `upstream`, a loopback port, and can lose the answers to Produce."""

    def __init__(self):
        self.upstream = None
        #: Hang up in place of passing on this many more acknowledgements.
        self.acks_to_drop = 0
        #: While set, Produce requests reach the broker, and their answers vanish.
        self.swallowing = False
        self.dropped = 0
        #: Keep this many more Produce requests from the broker. Use it only while `swallowing`.
        self.requests_to_drop = 0
        super().__init__(self._relay)

    def _relay(self, client):
        produce_requests = set()

        def pass_requests(broker):
            with client.makefile("rb") as stream, contextlib.suppress(OSError):
                while request := read_frame(stream):
                    if int.from_bytes(request[:2]) == PRODUCE:
                        produce_requests.add(request[4:8])
                        if self.requests_to_drop:
                            self.requests_to_drop -= 1
                            self.dropped += 1
                            continue
                    broker.sendall(framed(request))
                broker.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self.upstream)) as broker:
            threading.Thread(target=pass_requests, args=(broker,), daemon=True).start()
            with broker.makefile("rb") as stream:
                while reply := read_frame(stream):
                    if reply[:4] not in produce_requests:
                        client.sendall(framed(reply))
                    elif self.swallowing:
                        self.dropped += 1
                    elif self.acks_to_drop:
                        self.acks_to_drop -= 1
                        self.dropped += 1
                        return
                    else:
                        client.sendall(framed(reply))
