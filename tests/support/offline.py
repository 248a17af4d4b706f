"""Keeps this process from reaching beyond loopback, and fails the test if it tried.

It sees Python's sockets, gRPC's channels, new processes and the search for Google credentials.
It cannot see the clients inside TensorFlow and obstore: point those at a server on loopback.
"""

import contextlib
import os
import socket
import sys

import pytest

LOOPBACK = ("localhost", "127.0.0.1", "::1")

_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
# Where each of these events has its command line.
_LAUNCHES = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.exec": 1, "os.system": 0}
_guards = []


class Blocked(OSError):
    """As a missing network would raise."""


class _Guard:
    def __init__(self, hosts, commands):
        self.hosts, self.commands, self.attempts = hosts, commands, []

    def block(self, attempt):
        self.attempts.append(attempt)
        raise Blocked(f"This test allows no {attempt}")

    def check_host(self, kind, host):
        host = host.decode() if isinstance(host, bytes) else host
        if host is not None and host not in self.hosts:
            self.block(f"{kind} {host}")

    def check_event(self, event, arguments):
        if event in _LOOK_UPS:
            self.check_host("look-up of", arguments[0])
        elif event == "socket.getnameinfo":
            self.check_host("look-up of", arguments[0][0])
        elif event in _SENDS and (address := arguments[1]) is not None:
            self.check_host("connection to", address[0] if isinstance(address, tuple) else address)
        elif event in _LAUNCHES:
            words = arguments[_LAUNCHES[event]]
            words = [words] if isinstance(words, str | bytes) else words
            command = " ".join(map(os.fsdecode, words))
            if not any(part in command for part in self.commands):
                self.block(f"process {command}")


def _audit(event, arguments):
    for guard in _guards:
        guard.check_event(event, arguments)


sys.addaudithook(_audit)  # No hook can be removed, so this one idles between tests.


@contextlib.contextmanager
def offline(hosts=LOOPBACK, commands=()):
    """Block and record every attempt, in any thread, and fail on leaving if there was one.

    Args:
        hosts: Those that may be looked up and reached.
        commands: A process may start if its command line holds one of these. It is not watched.
    """
    import google.auth
    import grpc._channel
    import grpc.aio._channel

    guard = _Guard(hosts, commands)

    def checked_channel(create):
        def create_if_allowed(self, target, *rest, **keywords):
            guard.check_host("gRPC channel to", target.rsplit(":", 1)[0].strip("[]"))
            create(self, target, *rest, **keywords)

        return create_if_allowed

    def checked_connect(connect):  # It would look a name up before the audit event.
        def connect_if_allowed(self, address):
            guard.check_event("socket.connect", (self, address))
            return connect(self, address)

        return connect_if_allowed

    with pytest.MonkeyPatch.context() as patch:
        for channel in (grpc._channel.Channel, grpc.aio._channel.Channel):
            patch.setattr(channel, "__init__", checked_channel(channel.__init__))
        for name in ("connect", "connect_ex"):
            patch.setattr(socket.socket, name, checked_connect(getattr(socket.socket, name)))
        patch.setattr(
            google.auth, "default", lambda *_, **__: guard.block("search for credentials")
        )
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)  # A proxy on loopback would carry anything out.
        _guards.append(guard)
        try:
            yield
        finally:
            _guards.remove(guard)
            assert not guard.attempts, f"Blocked: {guard.attempts}"
