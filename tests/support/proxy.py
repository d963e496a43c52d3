"""A TCP proxy on loopback that misbehaves on demand, as a network does."""

import contextlib
import socket
import threading
import time


class Proxy:
    """Forwards `port` to a server of the test's own. `heal` undoes every fault."""

    def __init__(self, server_port, delay=0):
        """Each reply is held for `delay` seconds."""
        self._server_port, self._delay = server_port, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.refused = 0
        """How many connections were turned away."""
        self.dropped = 0
        """How many replies were lost."""
        self._lock = threading.Lock()
        self._links = set()
        self._flowing = threading.Event()
        self.heal()
        _in_background(self._accept)

    def url(self, server_url):
        """The same URL, through the proxy."""
        direct = f"127.0.0.1:{self._server_port}"
        assert direct in server_url
        return server_url.replace(direct, f"127.0.0.1:{self.port}")

    def cut(self):
        """End the open connections. New ones still work."""
        with self._lock:
            links, self._links = self._links, set()
        for link in links:
            link.end()

    def refuse(self):
        """End the open connections, and each new one at once."""
        self._refusing = True
        self.cut()

    def admit(self):
        """Stop refusing, and leave the other faults as they are."""
        self._refusing = False

    def stall(self):
        """Hold back every byte, and end nothing."""
        self._flowing.clear()

    def drop_reply(self, when=lambda request: True, times=1):
        """Deliver a request, and end its connection when the server answers.

        `when` sees each piece of bytes that a client sends, and picks the request.
        """
        with self._lock:
            self._when, self._drops_left = when, times

    def heal(self):
        self.admit()
        self.drop_reply(times=0)
        self._flowing.set()

    def close(self):
        self._refusing = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, socket.socket() as server:
            link = _Link(client, server)
            with self._lock:
                if self._refusing or server.connect_ex(("127.0.0.1", self._server_port)):
                    self.refused += 1
                    return
                self._links.add(link)
            replies = _in_background(self._pump, link, server, client)
            self._pump(link, client, server)
            replies.join()
            with self._lock:
                self._links.discard(link)

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 18)) and self._lets_through(link, source, data):
                if self._delay and source is link.server:
                    time.sleep(self._delay)
                sink.sendall(data)
        self._flowing.wait()
        link.end()

    def _lets_through(self, link, source, data):
        self._flowing.wait()
        with self._lock:
            if source is link.client:
                if self._drops_left and not link.doomed and self._when(data):
                    self._drops_left -= 1
                    link.doomed = True
            elif link.doomed:
                self.dropped += 1
                return False
        return True


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.doomed = False

    def end(self):
        for one in (self.client, self.server):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="proxy", daemon=True)
    thread.start()
    return thread
