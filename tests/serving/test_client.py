"""The client that asks for the next chunk while the robot runs the current one."""

import json
import re
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from tests.support import ROOT, run
from tests.support.serving import served
from trackway import TrackwayError
from trackway.config import parse
from trackway.errors import MachineFailure
from trackway.serving import client as module
from trackway.serving.client import Client, RealTimeClient
from trackway.serving.config import ServeConfig
from trackway.serving.session import Session


class Delayed:
    """Stands for the server and the thread. A reply is ready `delay` steps after its request.

    Its action for step t, planned at step p, is (p, t).
    """

    def __init__(self, delay, **metadata):
        self.metadata = {"chunk_length": 8, "execution_steps": 3, "real_time": True} | metadata
        self.delay, self.step, self.requests = delay, 0, []

    def submit(self, infer, request):
        future, due = Future(), self.step + self.delay
        future.set_result(infer(request))
        future.done = lambda: self.step >= due
        return future

    def infer(self, request):
        self.requests.append(request)
        return {"actions": np.column_stack([np.full(8, self.step), self.step + np.arange(8)])}


def play(monkeypatch, server, count, **options):
    monkeypatch.setattr(module, "ThreadPoolExecutor", lambda _: server)
    client, state, actions = RealTimeClient(server, **options), np.zeros(1), []
    for step in range(count):
        server.step = state[0] = step  # One buffer, as a driver has.
        actions.append(client.act({"state": state}))
    return client, np.array(actions).T.tolist()


def test_each_step_takes_its_own_action_from_the_newest_chunk_that_has_arrived(monkeypatch):
    server = Delayed(2, n_obs=2)
    client, (planned, meant_for) = play(monkeypatch, server, 12, steps=3)
    assert meant_for == list(range(12)) and client.stalls == 0
    assert planned == [0, 0, 0, 0, 0, 3, 3, 3, 6, 6, 6, 9]
    timing = [request.get("real_time") for request in server.requests]
    assert timing == [None, {"elapsed": 3, "delay": 1}, *[{"elapsed": 3, "delay": 2}] * 2]
    histories = [[step["state"][0] for step in request["history"]] for request in server.requests]
    assert histories == [[], [2], [5], [8]]


def test_with_real_time_chunking_it_asks_again_as_soon_as_a_reply_arrives(monkeypatch):
    _, (planned, meant_for) = play(monkeypatch, Delayed(3), 11)
    assert meant_for == list(range(11)) and planned == [0, 0, 0, 0, 1, 1, 1, 4, 4, 4, 7]


def test_a_reply_that_comes_too_late_is_waited_for_and_counted(monkeypatch, caplog):
    server = Delayed(7, real_time=False)
    client, (planned, meant_for) = play(monkeypatch, server, 12)
    assert meant_for == list(range(12)) and planned == [0] * 8 + [3] * 3 + [9]
    assert client.stalls == 2 and caplog.text.count("A chunk ran out") == 1
    assert all(request.keys() == {"state"} for request in server.requests[1:])
    assert server.requests[0]["episode_start"]


def test_steps_beyond_the_chunk_are_refused():
    with pytest.raises(TrackwayError, match="Give 1 to 8"):
        RealTimeClient(Delayed(1), steps=9)


def test_the_robot_goes_on_acting_while_a_real_server_plans(policy_of, monkeypatch):
    policy, may_answer, answer = policy_of("flow"), threading.Event(), Session.answer
    states = [{"state": np.full(3, step / 10)} for step in range(9)]

    def held(session, message):
        assert "real_time" not in message or may_answer.wait(60)
        return answer(session, message)

    with served(policy) as server, RealTimeClient(Client(server.url), 4, delay=4) as client:
        monkeypatch.setattr(Session, "answer", held)
        actions = [client.act(state) for state in states[:8]]
        may_answer.set()
        actions.append(client.act(states[8]))
        client.reset()
        with pytest.raises(TrackwayError, match="lacks 'state'"):
            client.act({})
        assert client.act(states[0]).shape == (2,)
    policy.reset(seed=0)
    policy.reset()
    policy.observe(states[0])
    first = policy.chunk()
    for state in states[3:5]:
        policy.observe(state)
    np.testing.assert_array_equal(actions, [*first, policy.chunk(elapsed=4, delay=4)[4]])


def test_a_client_logs_each_kind_of_warning_once_and_says_when_the_server_is_gone(
    policy_of, caplog
):
    with served(policy_of("state"), api_key="sesame") as server:
        with pytest.raises(MachineFailure, match=r"401.*the API key"):
            Client(server.url)
        client = Client(server.url, "sesame")
        for value in (100, 200):
            client.infer({"state": np.full(3, value)})
    assert [r.name for r in caplog.records].count(module.__name__) == 1
    with pytest.raises(MachineFailure, match="does not answer"):
        client.infer({"state": np.zeros(3)})


def test_the_client_imports_only_numpy_msgpack_and_websockets():
    code = "import sys; old = set(sys.modules); import trackway.serving.client"
    code += "; print(*sys.modules.keys() - old)"
    packages = {name.split(".")[0] for name in run("python", "-c", code).stdout.split()}
    others = {name for name in packages - sys.stdlib_module_names if "cython" not in name}
    assert others == {"trackway", "numpy", "msgpack", "websockets"}


def test_the_manuals_examples_run(policy_of):
    page = (ROOT / "docs/serving.md").read_text()
    names = {"state": np.zeros(3), "goal": np.zeros(2)}
    with served(policy_of("state")) as server:
        for code in re.findall(r"```python\n(.*?)```", page, re.S):
            exec(code.replace("8000", str(server.port)), names)
    assert names["actions"].shape == (4, 2) and names["action"].shape == (2,)
    (settings,) = re.findall(r"```json\n(.*?)```", page, re.S)
    assert parse(ServeConfig, json.loads(settings)).fields["top"].channels_first
    assert all(f"`{key}`" in page for key in server.metadata.keys() - {"trackway", "dataset"})
