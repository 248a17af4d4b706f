"""As much of Dataflow's and Storage's REST APIs as a launch uses, on loopback."""

import base64
import contextlib
import dataclasses
import json
import math
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse

import google_crc32c

from tests.support import ROOT

DROP = "drop"
ENDED = ("DONE", "FAILED", "CANCELLED")
_JOBS = r"/v1b3/projects/my-project/locations/us-central1/jobs"
_ROUTES = {
    "list": ("GET", _JOBS),
    "create": ("POST", _JOBS),
    "get": ("GET", _JOBS + r"/([^/]+)"),
    "cancel": ("PUT", _JOBS + r"/([^/]+)"),
    "messages": ("GET", _JOBS + r"/([^/]+)/messages"),
    "bucket": ("GET", r"/storage/v1/b/lab"),
    "upload": ("POST", r"/upload/storage/v1/b/lab/o"),
    "content": ("PUT", r"/content/(.+)"),
}


def documented_options(without=()):
    """The Beam options of the command in docs/scaling.md, less those that hold any of `without`."""
    text = (ROOT / "docs/scaling.md").read_text().replace("\\\n", " ")
    line = re.search(r"trackway convert gs://.* -- (.*DataflowRunner.*)", text)[1]
    options = shlex.split(line.replace("BUCKET", "lab"))
    return [option for option in options if not any(part in option for part in without)]


@dataclasses.dataclass
class FakeJob:
    id: str
    request: dict
    states: list  # The first is the present one. Each look at the job moves it on.

    def describe(self):
        named = {key: self.request[key] for key in ("name", "clientRequestId")}
        return named | {"id": self.id, "currentState": f"JOB_STATE_{self.states[0]}"}


class FakeDataflow:
    """The project `my-project` and the bucket `lab`.

    Attributes:
        states: Those that each new job passes through. On reaching DONE, it runs its staged graph.
        errors: The messages in every job's log.
        before, after: For a kind of request, a function to call once around the next one.
        requests: The kind of each so far, as in `_ROUTES`.
        tokens: The `Authorization` headers that they had, with None for none.
    """

    def __init__(self):
        self.states, self.errors = ["PENDING", "RUNNING", "DONE"], []
        self.jobs, self.staged, self.requests = [], {}, []
        self.before, self.after, self._faults = {}, {}, {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.tokens = set()
        self._server.answer, self._server.tokens = self._answer, self.tokens
        self.port = self._server.server_port
        # Beam takes only this spelling for a service on this machine.
        self.endpoint = f"http://localhost:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def options(self, without=()):
        """The documented options, aimed at this service. `pip freeze` would take a second."""
        ours = [f"--dataflow_endpoint={self.endpoint}", "--no_auth"]
        ours += ["--experiments=disable_logging_submission_environment"]
        return [o for o in documented_options() + ours if not any(part in o for part in without)]

    def fail(self, kind, status, times=math.inf, is_done=False):
        """Answer with `status`, or `DROP` the line. With `is_done`, the request takes effect all the same."""
        self._faults[kind] = [status, times, is_done]

    def mend(self):
        self._faults = {}

    def graph(self, job):
        """The pipeline that was staged for `job`."""
        from apache_beam.portability.api import beam_runner_api_pb2

        url = job.request["environment"]["sdkPipelineOptions"]["options"]["pipelineUrl"]
        return beam_runner_api_pb2.Pipeline.FromString(self.staged[url.removeprefix("gs://lab/")])

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method, url, body):
        url = urlparse(url)
        for kind, (verb, pattern) in _ROUTES.items():  # noqa: B007
            if verb == method and (match := re.fullmatch(pattern, url.path)):
                break
        else:
            self.requests.append(url.path)
            return _error(404)
        self.requests.append(kind)
        self.before.pop(kind, lambda: None)()
        status, times, is_done = fault = self._faults.get(kind, [None, 0, False])
        fault[1] = max(times - 1, 0)
        if is_done or not times:
            answer = getattr(self, f"_{kind}")(*match.groups(), dict(parse_qsl(url.query)), body)
        self.after.pop(kind, lambda: None)()
        return _error(status) if times else answer

    def _list(self, query, _):
        return 200, {
            "jobs": [j.describe() for j in self.jobs if j.request["name"] == query["name"]]
        }

    def _create(self, _, body):
        request = json.loads(body)
        for job in self.jobs:
            if job.request["name"] == request["name"] and job.states[0] not in ENDED:
                return 200, job.describe()
        self.jobs.append(FakeJob(f"job-{len(self.jobs)}", request, list(self.states)))
        return 200, self.jobs[-1].describe()

    def _job(self, id):
        return next(job for job in self.jobs if job.id == id)

    def _get(self, id, *_):
        job = self._job(id)
        if len(job.states) > 1:
            del job.states[0]
            if job.states[0] == "DONE":
                run_graph(self.graph(job))
        return 200, job.describe()

    def _cancel(self, id, _, body):
        job = self._job(id)
        if json.loads(body)["requestedState"] != 5 or job.states[0] in ENDED:  # 5 is CANCELLED.
            return _error(400)
        job.states = ["CANCELLING", "CANCELLING", "CANCELLED"]
        return 200, job.describe()

    def _messages(self, *_):
        return 200, {"jobMessages": [{"messageText": text} for text in self.errors]}

    def _bucket(self, *_):
        return 200, {"name": "lab"}

    def _upload(self, _, body):
        return 200, {}, {"Location": f"{self.endpoint}/content/{json.loads(body)['name']}"}

    def _content(self, name, _, body):
        self.staged[name] = body
        checksum = base64.b64encode(google_crc32c.Checksum(body).digest()).decode()
        return 200, {"name": name, "crc32c": checksum}


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.tokens.add(self.headers.get("Authorization"))
        status, content, *headers = self.server.answer(self.command, self.path, body)
        if status == DROP:
            return
        content = json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):  # An interrupted client has gone.
            self.send_response(status)
            for name, value in dict(*headers, **{"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = _handle

    def log_message(self, *_):
        pass


def _error(status):
    return status, {"error": {"code": status, "message": f"The service says\n{status}."}}


def run_graph(graph):
    """In place of the workers' containers."""
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.portability import python_urns
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    for environment in graph.components.environments.values():
        environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
        del environment.dependencies[:]
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()
