"""The websocket server. Each client has a thread, so one that is slow or dead holds up no other."""

import contextlib
import hmac
import ipaddress
import logging
import socket
import threading
import time
from http import HTTPStatus
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from trackway.errors import TrackwayError
from trackway.policies.policy import Policy
from trackway.serving.config import ServeConfig
from trackway.serving.protocol import pack, unpack
from trackway.serving.session import Session, rehearse

log = logging.getLogger(__name__)
# websockets logs each health check and each dropped connection, the latter with a traceback.
_quiet = logging.Logger("websockets", logging.CRITICAL)

_MOST_ERROR_CHARACTERS = 2_000
_DEAD_AFTER_MILLISECONDS = 40_000  # as websockets' own keepalive


def address_to_bind(host: str, port: int, is_guarded: bool) -> tuple[socket.AddressFamily, str]:
    """Refuse a host that other machines can reach, unless it has a key or was meant to have none."""
    if not 0 <= port < 1 << 16:
        raise TrackwayError(f"There is no port {port}. Give one up to 65535, or 0 for any.")
    try:
        candidates = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise TrackwayError(f"'{host}' is no address ({error}). Check --host.") from None
    family, *_, address = candidates[0]
    if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
        raise TrackwayError(
            f"Other machines can reach {host or 'every address'}, and could then use the policy. Set "
            "TRACKWAY_API_KEY or --api-key, or give --no-api-key on a network that you trust."
        )
    return family, str(address[0])


class PolicyServer:
    """Serves a policy by openpi's websocket protocol, as `trackway serve` does.

    Making one compiles the policy, and only then listens. Each client gets a thread of its own.

    Args:
        policy: What `trackway.load_policy` returned.
        config: A `trackway.serving.config.ServeConfig`. It says how to read requests, and limits
            commands and messages.
        host: The address to bind. Any but loopback needs `api_key` or `no_api_key`.
        port: The port to listen on, or 0 for a free one.
        api_key: What clients must send as `Authorization: Api-Key KEY`.
        no_api_key: Lets anyone who can reach `host` use the policy.

    Attributes:
        metadata: What each client is sent when it connects.
        port: The port that it listens on.
        url: Its `ws://` address.

    Examples:
        >>> import threading, trackway
        >>> from trackway.serving.server import PolicyServer
        >>> server = PolicyServer(trackway.load_policy("runs/first"), port=0)
        >>> threading.Thread(target=server.serve_forever, daemon=True).start()
        >>> server.url == f"ws://127.0.0.1:{server.port}"
        True
        >>> server.metadata["chunk_length"], server.metadata["fps"]
        (4, 20.0)
        >>> server.shutdown()
    """

    def __init__(
        self,
        policy: Policy,
        config: ServeConfig | None = None,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        no_api_key: bool = False,
    ) -> None:
        family, address = address_to_bind(host, port, bool(api_key) or no_api_key)
        self._policy, self._config, self._api_key = policy, config or ServeConfig(), api_key
        self.metadata = rehearse(policy, self._config)
        self._greeting = pack(self.metadata)
        self._places = threading.BoundedSemaphore(self._config.max_clients)
        try:
            listener = socket.create_server((address, port), family=family)
        except OSError as error:
            raise TrackwayError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
            ) from None
        self._server = serve(
            self._converse,
            sock=listener,
            process_request=self._admit,
            # A web page may open a websocket to loopback, and says so by its Origin.
            origins=[None],
            compression=None,
            max_size=self._config.max_message_bytes,
            max_queue=2,
            server_header=None,
            logger=_quiet,
        )
        self.port: int = listener.getsockname()[1]
        self.url = f"ws://{f'[{address}]' if ':' in address else address}:{self.port}"

    def serve_forever(self) -> None:
        """Answer clients until `shutdown` is called, or until the process is interrupted."""
        with self._server:
            self._server.serve_forever()

    def shutdown(self) -> None:
        """Stop listening. Call it from another thread than `serve_forever`."""
        self._server.shutdown()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if self._api_key:
            sent = "\n".join(request.headers.get_all("Authorization"))
            pair = (
                text.encode(errors="surrogateescape") for text in (sent, f"Api-Key {self._api_key}")
            )
            if not hmac.compare_digest(*pair):
                return connection.respond(HTTPStatus.UNAUTHORIZED, "Send this server's API key.\n")
        return None

    def _converse(self, connection: ServerConnection) -> None:
        if not self._places.acquire(blocking=False):
            connection.close(1013, "The server has `max_clients` clients already.")
            return
        try:
            with contextlib.suppress(ConnectionClosed):
                self._answer_all(connection)
        finally:
            self._places.release()
        if (ending := connection.protocol.close_sent) and ending.code == 1009:
            log.warning("A client was dropped: %s. Raise `max_message_bytes`.", ending.reason)

    def _answer_all(self, connection: ServerConnection) -> None:
        # Pings cannot find a client that has stopped reading: they queue behind the blocked reply.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            connection.socket.setsockopt(socket.IPPROTO_TCP, option, _DEAD_AFTER_MILLISECONDS)
        session, client = Session(self._policy, self._config), connection.remote_address[0]
        reported: set[str] = set()
        timing: dict[str, float] = {}
        connection.send(self._greeting)
        for message in connection:
            start = time.perf_counter()
            reply, remarks = _reply_to(message, session)
            if isinstance(reply, dict):
                timing["infer_ms"] = 1000 * (time.perf_counter() - start)
                connection.send(pack(reply | {"server_timing": timing}))
            else:
                connection.send(reply)
            timing["prev_total_ms"] = 1000 * (time.perf_counter() - start)
            for kind in remarks.keys() - reported:  # Once each, since a robot repeats itself.
                reported.add(kind)
                log.warning("Client %s: %s", client, ascii(remarks[kind])[1:-1].replace("\\'", "'"))


def _reply_to(
    message: str | bytes, session: Session
) -> tuple[dict[str, Any] | str, dict[str, str]]:
    """The reply, which is text if it is an error, and what to log by its kind."""
    try:
        if isinstance(message, str):
            raise TrackwayError("The message is text. Send a binary one, of msgpack.")
        reply = session.answer(unpack(message))
    except TrackwayError as error:
        text = str(error)[:_MOST_ERROR_CHARACTERS]
        return text, {"refused": f"A request was refused. {text}"}
    except Exception:
        log.exception("A request failed.")
        return "The server failed on this request. Its log has the cause.", {}
    return reply, reply.get("warnings", {})
