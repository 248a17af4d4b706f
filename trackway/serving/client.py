"""A robot's side of `trackway serve`. It imports only NumPy, msgpack and websockets."""

import collections
import copy
import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from trackway.errors import MachineFailure, TrackwayError
from trackway.serving.protocol import pack, unpack

log = logging.getLogger(__name__)

_DELAYS_REMEMBERED = 10


class Client:
    """Asks a policy server for one chunk at a time, and waits for it.

    It imports only NumPy, msgpack and websockets. As a context manager, it closes itself.

    Args:
        url: The server's address. No proxy is used.
        api_key: The key that the server was started with, if any.
        timeout: The most seconds to wait for the server. After that, the connection is closed.

    Attributes:
        metadata: What the server announced, such as its `observation` fields, `fps` and
            `chunk_length`.

    Examples:
        >>> import threading, numpy as np, trackway
        >>> from trackway.serving.client import Client
        >>> from trackway.serving.server import PolicyServer
        >>> server = PolicyServer(trackway.load_policy("runs/first"), port=0)
        >>> threading.Thread(target=server.serve_forever, daemon=True).start()

        On the robot:

        >>> client = Client(server.url)
        >>> list(client.metadata["observation"])
        ['state']
        >>> client.infer({"state": np.zeros(3), "history": []})["actions"].shape
        (4, 2)
        >>> client.close()
        >>> server.shutdown()
    """

    def __init__(
        self, url: str = "ws://127.0.0.1:8000", api_key: str | None = None, timeout: float = 60.0
    ) -> None:
        self._url, self._timeout, self._stack = url, timeout, ExitStack()
        self._warned: set[str] = set()
        headers = {"Authorization": f"Api-Key {api_key}"} if api_key else None
        options: dict[str, Any] = {"compression": None, "max_size": None, "proxy": None}
        try:
            self._socket = self._stack.enter_context(
                connect(url, additional_headers=headers, open_timeout=timeout, **options)
            )
            self.metadata = self._receive()
        except (OSError, WebSocketException) as error:
            raise self._lost(error) from error

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Send an observation, and wait for its chunk.

        Args:
            request: The policy's fields, in the dataset's units. It may also hold a `prompt`, a
                `goal`, and a `history` of the observations just before it, oldest first.

        Returns:
            The reply. Its `actions` are the chunk `[T, A]`, in the dataset's units. Each kind of
            warning in its `warnings` is logged once.

        Raises:
            TrackwayError: The server refused the request, and the connection stays open. Or the
                server does not answer, and the connection is closed.
        """
        try:
            self._socket.send(pack(request))
            reply = self._receive()
        except (OSError, WebSocketException) as error:
            raise self._lost(error) from error
        for kind in reply.get("warnings", {}).keys() - self._warned:
            self._warned.add(kind)
            log.warning("%s", reply["warnings"][kind])
        return reply

    def close(self) -> None:
        """End the connection."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> dict[str, Any]:
        if isinstance(message := self._socket.recv(self._timeout), str):
            raise TrackwayError(message)
        return unpack(message)

    def _lost(self, error: Exception) -> MachineFailure:
        self._stack.close()  # A late reply would be taken for the next request's.
        return MachineFailure(
            f"{self._url} does not answer: {error}. Check that `trackway serve` runs there, and the API key."
        )


class _Request(NamedTuple):
    step: int
    reply: Future[dict[str, Any]]


class RealTimeClient:
    """Gives an action at every step, and asks for the next chunk while the current one runs.

    The chunks of a `flow` policy join smoothly, by real-time chunking. With any other head, the
    client switches to the new chunk as it arrives. It keeps the history, and sends it with each
    request. As a context manager, it closes itself.

    Args:
        client: The connection. Nothing else may use it meanwhile.
        steps: The fewest actions between two requests. With real-time chunking the default is 1, so
            it asks again as soon as a reply arrives. Otherwise the default is the run's
            `execution.steps`.
        delay: The steps that a reply is expected to take at first. By default, that follows from
            the first request's time and the policy's rate. Later it is the longest of the last ten
            delays.

    Attributes:
        stalls: How often a chunk ran out, so that `act` had to wait for the server.

    Examples:
        >>> import threading, numpy as np, trackway
        >>> from trackway.serving.client import Client, RealTimeClient
        >>> from trackway.serving.server import PolicyServer
        >>> server = PolicyServer(trackway.load_policy("runs/first"), port=0)
        >>> threading.Thread(target=server.serve_forever, daemon=True).start()

        On the robot:

        >>> robot_side = RealTimeClient(Client(server.url))
        >>> robot_side.reset()
        >>> robot_side.act({"state": np.zeros(3)}).shape, robot_side.stalls
        ((2,), 0)
        >>> robot_side.close()
        >>> server.shutdown()
    """

    def __init__(self, client: Client, steps: int | None = None, delay: int | None = None) -> None:
        metadata = client.metadata
        usual = 1 if metadata.get("real_time") else metadata.get("execution_steps", 1)
        self._steps = usual if steps is None else steps
        if not 1 <= self._steps <= (length := metadata.get("chunk_length", math.inf)):
            raise TrackwayError(
                f"`steps` is {steps}, and a chunk has {length}. Give 1 to {length}."
            )
        self._client, self._worker, self.stalls = client, ThreadPoolExecutor(1), 0
        self._history: collections.deque[Any] = collections.deque(maxlen=metadata.get("n_obs", 1))
        self._delays = collections.deque([] if delay is None else [delay], _DELAYS_REMEMBERED)
        self._pending: _Request | None = None
        self.reset()

    def reset(self) -> None:
        """Start an episode: forget the history, the chunk and any reply that is under way."""
        self._history.clear()
        self._pending, self._chunk = None, np.zeros((0, 0))
        self._step = self._chunk_start = 0

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Take one step. Call it at the policy's rate.

        The first step of an episode waits for its chunk.

        Args:
            observation: A request as for `Client.infer`, without a `history`.

        Returns:
            The command `[A]` for this step, in the dataset's units.

        Raises:
            TrackwayError: The server refused a request, or is gone. Stop the robot. The next call
                starts an episode.
        """
        self._history.append(copy.deepcopy(observation))  # Drivers reuse their buffers.
        try:
            self._keep_chunk_fresh()
        except TrackwayError:
            self.reset()
            raise
        self._step += 1
        return self._chunk[self._step - 1 - self._chunk_start].copy()

    def close(self) -> None:
        """End the connection."""
        self._client.close()
        self._worker.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep_chunk_fresh(self) -> None:
        if self._pending and self._pending.reply.done():
            self._switch(self._pending)
        age = self._step - self._chunk_start
        if not self._pending and age >= min(self._steps, len(self._chunk)):
            self._pending = _Request(
                self._step, self._worker.submit(self._client.infer, self._request(age))
            )
        if self._pending and age >= len(self._chunk):
            self.stalls += bool(self._step)
            if self.stalls == 1 and self._step:
                log.warning(
                    "A chunk ran out before the next came. It must cover both `steps` and the "
                    "delay, so lower `steps`, or train with a larger `data.n_action`."
                )
            self._switch(self._pending)

    def _request(self, age: int) -> dict[str, Any]:
        *earlier, newest = self._history
        request = {**newest, "history": earlier} if self._history.maxlen != 1 else {**newest}
        if not self._step:
            request["episode_start"] = True
        elif self._client.metadata.get("real_time"):
            request["real_time"] = {"elapsed": age, "delay": max(self._delays)}
        return request

    def _switch(self, request: _Request) -> None:
        start = time.perf_counter()
        self._chunk, self._chunk_start = request.reply.result()["actions"], request.step
        self._pending = None
        if self._step:
            self._delays.append(self._step - request.step)
        elif not self._delays:
            rate = self._client.metadata.get("fps") or 0
            self._delays.append(max(1, math.ceil((time.perf_counter() - start) * rate)))
