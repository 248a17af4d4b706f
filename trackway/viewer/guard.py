"""Keeps other sites' pages from reading the dataset or changing its edits through the user's browser."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With any port, because SSH may forward another to ours.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    "img-src 'self'",
    "style-src 'self'",
    "style-src-elem 'self' 'unsafe-inline'",  # plotly.js adds style sheets of its own.
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    # Another dataset, or another version of Trackway, may be at this address tomorrow.
    "Cache-Control": "no-cache",
}


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        reason = _refusal(scope) if scope["type"] == "http" else None
        app = PlainTextResponse(reason, 403) if reason else self._app
        await app(scope, receive, send_with_headers)


def _refusal(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    # Another site can point its own name at 127.0.0.1, and would then count as the same origin.
    if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
        return "Open the viewer at 127.0.0.1 or localhost. From another machine, use `ssh -L`."
    is_reading = scope["method"] in ("GET", "HEAD")
    if is_reading and scope["path"] == "/":  # Any page may link here.
        return None
    is_same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
    if not is_same_origin or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return "The viewer answers only its own page."
    # No other page can send this type without first asking leave, which is never granted.
    if not is_reading and headers.get("content-type", "").split(";")[0] != "application/json":
        return "A change must be sent as application/json."
    return None
