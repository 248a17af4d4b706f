"""The viewer's routes, and the server that listens for them on loopback."""

import asyncio
import errno
import functools
import importlib.util
import json
import socket
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from trackway.data.storage.edits import EditsChanged
from trackway.errors import TrackwayError
from trackway.threads import shared_pool
from trackway.viewer.editing import Conflict
from trackway.viewer.guard import Guard
from trackway.viewer.viewer import Viewer

HOST = "127.0.0.1"
IDENTITY_HEADER = "Trackway-Viewer"

_STATIC = Path(__file__).with_name("static")
_THREADS, _SECONDS_TO_FINISH = 16, 3
_BODY = pydantic.TypeAdapter(dict[str, Any])


def make_app(viewer: Viewer) -> Starlette:
    """The page, its scripts, and a route under `/api` for each method of `viewer`."""
    api = functools.partial(_route, viewer.identity)
    routes = [
        api("GET", "/dataset", viewer.describe),
        api("GET", "/status", viewer.status),
        api("PUT", "/scan", viewer.set_extent),
        api("GET", "/choices", viewer.choices),
        api("GET", "/ids/{episode_id}", viewer.find),
        api("GET", "/episodes", viewer.episodes),
        api("GET", "/episodes/{row}", viewer.episode),
        api("GET", "/episodes/{row}/lines", viewer.lines),
        api("GET", "/episodes/{row}/frames/{chunk}", viewer.frames),
        api("GET", "/episodes/{row}/review", viewer.review),
        api("PUT", "/episodes/{row}/edit", viewer.change),
        Route("/", lambda _: FileResponse(_STATIC / "index.html")),
        Mount("/plotly", StaticFiles(directory=_plotly_folder())),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    return Starlette(routes=routes, middleware=[Middleware(Guard)])


def listen(port: int) -> socket.socket:
    """A socket on loopback. Port 0 takes a free one."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = "is in use, perhaps by another viewer" if is_taken else f"cannot be used ({error})"
        raise TrackwayError(
            f"Port {port} {cause}. Give another --port, or 0 for any free one."
        ) from None
    # Connections inherit it. Without it, small replies wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(viewer: Viewer) -> uvicorn.Server:
    """`run([listener])` serves until SIGINT or SIGTERM, which it raises again afterwards."""
    config = uvicorn.Config(
        make_app(viewer),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    return uvicorn.Server(config)


def _route(identity: str, verb: str, path: str, method: Callable[..., Any]) -> Route:
    """The method's arguments come from the path, the query and the body, checked by their types."""
    call = pydantic.validate_call(method)

    def answer(request: Request, body: bytes) -> Response:
        try:
            arguments = _BODY.validate_json(body) if body else request.query_params
            result = call(**{**arguments, **request.path_params})
        except (Conflict, EditsChanged) as error:
            return _json({"error": str(error)}, 409)
        except (OSError, sqlite3.Error) as error:
            return _json({"error": str(error)}, 503)
        except (TrackwayError, pydantic.ValidationError) as error:
            return _json({"error": str(error)}, 400)
        if isinstance(result, bytes):
            return Response(result, media_type="application/octet-stream")
        return _json(result)

    async def endpoint(request: Request) -> Response:
        if request.headers.get(IDENTITY_HEADER, identity if verb == "GET" else None) != identity:
            error = "The viewer now has another dataset or edits file. Load this page again."
            return _json({"error": error}, 412)
        # Starlette's own threads would hold up the exit while they wait for a bucket.
        pool, body = shared_pool("viewer", _THREADS), await request.body()
        return await asyncio.wrap_future(pool.submit(answer, request, body))

    return Route(f"/api{path}", endpoint, methods=[verb])


def _json(content: Any, status: int = 200) -> Response:
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(text, status, media_type="application/json")


def _plotly_folder() -> Path:
    """It holds plotly.js. Importing the package would only cost time."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).parent / "package_data"
