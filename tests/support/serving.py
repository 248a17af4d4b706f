"""A policy server on loopback, and openpi's client for it."""

import contextlib
import threading

from openpi_client.websocket_client_policy import WebsocketClientPolicy

from trackway.config import parse
from trackway.serving.config import ServeConfig
from trackway.serving.server import PolicyServer


@contextlib.contextmanager
def served(policy, api_key=None, **settings):
    """A server on a free loopback port, in a thread of this process."""
    server = PolicyServer(policy, parse(ServeConfig, settings), port=0, api_key=api_key)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()


def openpi_client(server, **options):
    return WebsocketClientPolicy("127.0.0.1", server.port, **options)


def chunk_for(policy, *observations, goal=None):
    """What a policy gives directly, as the first chunk of an episode."""
    policy.reset(seed=0)
    for observation in observations:
        policy.observe(observation, goal)
    return policy.chunk()
