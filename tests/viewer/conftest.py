import contextlib
import itertools

import numpy as np
import pytest
from starlette.testclient import TestClient

from tests.viewer.rlds import write_arm
from trackway.viewer.examiner import Examiner
from trackway.viewer.scan import Scan
from trackway.viewer.server import IDENTITY_HEADER, make_app
from trackway.viewer.viewer import Viewer


class Client:
    """Asks a viewer in this process what its page would. The scan moves only when it is told to."""

    def __init__(self, viewer, http):
        self.viewer, self.http, self._tokens = viewer, http, itertools.count()

    def get(self, path, **query):
        response = self.http.get(f"/api/{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def ids(self, **query):
        listed = self.get("episodes", **{"token": next(self._tokens)} | query)
        return [episode["id"] for episode in listed["episodes"]]

    def lines(self, row, key, first=0, count=1, start=0, stop=10**9):
        query = {"key": key, "first": first, "count": count, "start": start, "stop": stop}
        return self.get(f"episodes/{row}/lines", **query)["lines"]

    def frames(self, row, chunk=0):
        """Encoded, by camera."""
        dataset, length = self.get("dataset"), self.get(f"episodes/{row}")["length"]
        size, cameras = dataset["limits"]["chunk"], dataset["cameras"]
        steps = min(size, length - chunk * size)
        content = np.frombuffer(self.http.get(f"/api/episodes/{row}/frames/{chunk}").content, "u1")
        head, rest = np.split(content, [4 * steps * len(cameras)])
        frames = np.split(rest, head.view("<u4").cumsum()[:-1])
        return {key: frames[at * steps : (at + 1) * steps] for at, key in enumerate(cameras)}

    def put(self, row, before, after):
        return self.http.put(f"/api/episodes/{row}/edit", json={"before": before, "after": after})

    def edit(self, row, **fields):
        before = self.get(f"episodes/{row}/review")["edit"]
        response = self.put(row, before, before | fields)
        assert response.status_code == 200, response.text

    def scan(self):
        while self.viewer.scan.step():
            pass
        return self


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("viewer") / "arm")


@pytest.fixture
def edits(tmp_path):
    return tmp_path / "edits" / "edits.json"


@pytest.fixture
def view(edits):
    with contextlib.ExitStack() as stack:

        def start(path, edits=edits, extent="all", **options):
            viewer = Viewer(str(path), edits and str(edits), **options)
            stack.callback(viewer.close)
            viewer.scan = Scan(viewer.dataset, viewer.catalogue, extent, Examiner)
            headers = {IDENTITY_HEADER: viewer.identity}
            http = TestClient(make_app(viewer), "http://127.0.0.1:8100", headers=headers)
            return Client(viewer, stack.enter_context(http))

        yield start
