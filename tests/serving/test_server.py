"""The server, through openpi's own client."""

import http.client
import itertools
import signal
import socket
import subprocess
import threading

import jax
import numpy as np
import pytest
from openpi_client import image_tools
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import trackway
from pipelines import cli
from tests.support import BIN, ROOT, smooth_frames
from tests.support.serving import chunk_for, openpi_client, served
from trackway import TrackwayError
from trackway.serving.server import address_to_bind
from trackway.serving.session import Session

STATE = {"state": np.float32([0.1, 0.2, 0.3])}
FRAME = smooth_frames(1, (24, 32))[0]
SEEN = STATE | {"top": FRAME, "prompt": "go left"}


def test_openpis_client_gets_the_policys_own_chunk_and_the_announcement(policy_of):
    policy = policy_of("state")
    with served(policy, metadata={"reset_pose": [0, 1]}) as server:
        client = openpi_client(server)
        first, second = client.infer(STATE), client.infer({"observation/state": STATE["state"]})
    policy.reset(seed=0)
    np.testing.assert_array_equal(first["actions"][:2], [policy.act(STATE) for _ in range(2)])
    np.testing.assert_array_equal(first["actions"], second["actions"])
    assert (first["actions"].shape, first["actions"].dtype) == ((4, 2), np.float32)
    assert first.keys() == {"actions", "policy_timing", "server_timing"}
    assert second["server_timing"].keys() == {"infer_ms", "prev_total_ms"}
    expected = {"fps": 10, "chunk_length": 4, "action_dim": 2, "n_obs": 1, "reset_pose": [0, 1]}
    expected["observation"] = {"state": {"shape": [3], "dtype": "float32", "keys": ["state"]}}
    assert client.get_server_metadata().items() >= expected.items()


def test_no_request_compiles_anything(policy_of):
    events = []

    def note(event, *_, **__):
        events.append(event)

    with served(policy_of("flow")) as flow, served(policy_of("camera")) as camera:
        jax.monitoring.register_event_duration_secs_listener(note)
        client = openpi_client(flow)
        client.infer({"state": [1, 2, 3]})
        client.infer(STATE | {"history": [STATE], "real_time": {"elapsed": 5, "delay": 2}})
        openpi_client(camera).infer(SEEN | {"prompt": "go go go right"})
        before = list(events)
        jax.jit(lambda x: x + 1)(0)
        jax.monitoring.unregister_event_duration_listener(note)
    assert not before and events


def test_no_history_is_built_from_the_brokers_requests(policy_of, caplog):
    policy, states = policy_of("flow"), [{"state": np.full(3, step / 10)} for step in range(8)]
    with served(policy) as server:
        broker = ActionChunkBroker(openpi_client(server), 4)
        replies = [broker.infer(state) for state in states]
    chunk_for(policy, states[0])
    policy.forget_observations()
    policy.observe(states[4])
    np.testing.assert_array_equal([reply["actions"] for reply in replies[4:]], policy.chunk()[:4])
    assert "has no 'history'" in replies[4]["warnings"]["no_history"]
    assert caplog.text.count("has no 'history'") == 1


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_request_carries_its_own_history(policy_of, length):
    policy, earlier = policy_of("flow"), [{"state": np.full(3, -n / 3)} for n in range(length)]
    with served(policy) as server:
        reply = openpi_client(server).infer(STATE | {"history": earlier})
    np.testing.assert_array_equal(reply["actions"], chunk_for(policy, *earlier, STATE))
    assert "warnings" not in reply


def test_clients_have_separate_noise_and_separate_chunks_under_way(policy_of):
    going_on = STATE | {"real_time": {"elapsed": 2, "delay": 1}}
    with served(policy_of("flow")) as server:
        alone, one, other = (openpi_client(server) for _ in range(3))
        expected = [alone.infer(request)["actions"] for request in (STATE, going_on)]
        actions = [one.infer(STATE)["actions"]]
        with pytest.raises(RuntimeError, match="no earlier chunk"):
            other.infer(going_on)
        other.infer({"state": [2, 2, 2]})
        actions.append(one.infer(going_on)["actions"])
    np.testing.assert_array_equal(actions, expected)


def test_a_slow_a_silent_or_a_dead_client_stalls_no_other(policy_of, monkeypatch):
    is_stuck, may_go_on, answer = threading.Event(), threading.Event(), Session.answer

    def slowly(session, message):
        if "slow" in message:
            is_stuck.set()
            may_go_on.wait(60)
        return answer(session, message)

    monkeypatch.setattr(Session, "answer", slowly)
    with served(policy_of("state")) as server, socket.create_connection(("127.0.0.1", server.port)):
        slow = threading.Thread(target=openpi_client(server).infer, args=[STATE | {"slow": True}])
        slow.start()
        dead = openpi_client(server)._ws.socket
        dead.sendall(b"\x82\xfe\xff")  # the start of a frame
        dead.shutdown(socket.SHUT_RDWR)
        assert is_stuck.wait(60)
        assert openpi_client(server).infer(STATE)["actions"].shape == (4, 2) and slow.is_alive()
        may_go_on.set()
        slow.join()


@pytest.mark.parametrize(
    ("fields", "request_"),
    [
        pytest.param(
            {"top": {"key": "images/cam_high", "channels_first": True}},
            STATE | {"images": {"cam_high": FRAME.transpose(2, 0, 1)}},
            id="aloha",
        ),
        pytest.param(
            {"top": {"key": "observation/image", "rotated": True}},
            {"observation/state": STATE["state"], "observation/image": np.rot90(FRAME, 2)},
            id="libero",
        ),
        pytest.param(
            {
                "top": {"key": "observation/exterior", "padded": True},
                "state": ["observation/joint_position", "observation/gripper_position"],
            },
            {
                "observation/exterior": image_tools.resize_with_pad(FRAME, 32, 32),
                "observation/joint_position": STATE["state"][:2],
                "observation/gripper_position": STATE["state"][2:],
            },
            id="droid",
        ),
    ],
)
def test_a_robots_own_form_is_read_through_a_mapping(policy_of, fields, request_):
    policy = policy_of("camera")
    with served(policy, fields=fields, default_prompt="go left", chunk_length=3) as server:
        client = openpi_client(server)
        actions, told = (
            client.infer(request_ | more)["actions"] for more in ({}, {"prompt": "go right"})
        )
        with pytest.raises(RuntimeError, match=f"lacks '{fields['top']['key']}'"):
            client.infer(SEEN)
    np.testing.assert_allclose(actions, chunk_for(policy, SEEN)[:3], 1e-6)
    assert not np.allclose(actions, told)


@pytest.mark.parametrize(
    ("name", "sent", "state"), [("arm", [1, 2], [1, 2, 0.3]), ("grip", [0.25], [0.1, 0.2, 0.75])]
)
def test_a_mapped_declared_field_is_read_although_the_request_has_the_stored_one(
    policy_of, name, sent, state
):
    with served(policy := policy_of("declared"), fields={name: "mine"}) as server:
        actions = openpi_client(server).infer(STATE | {"mine": sent})["actions"]
    np.testing.assert_allclose(actions, chunk_for(policy, {"state": state}), atol=1e-5)


def test_a_mapping_changes_one_camera_where_a_stored_name_is_also_a_declared_one(policy_of):
    policy, other = policy_of("swapped"), smooth_frames(1, (24, 32), 5)[0]
    for name, rest in ("ab", "ba"):
        with served(policy, fields={name: "mine"}) as server:
            actions = openpi_client(server).infer(STATE | {"mine": FRAME, rest: other})["actions"]
        np.testing.assert_array_equal(
            actions, chunk_for(policy, STATE | {name: FRAME, rest: other})
        )


def test_a_goal_that_is_a_lone_frame_is_turned_like_the_observations(policy_of):
    policy, turned = policy_of("picture"), np.rot90(FRAME, 2)
    with served(policy, fields={"top": {"key": "image", "rotated": True}}) as server:
        actions = openpi_client(server).infer(STATE | {"image": turned, "goal": turned})["actions"]
    np.testing.assert_array_equal(actions, chunk_for(policy, STATE | {"top": FRAME}, goal=FRAME))


@pytest.mark.parametrize("kind", ["state", "choices"])
def test_a_network_that_gives_nan_gives_no_command(policy_of, monkeypatch, kind):
    policy = policy_of(kind)
    nan = {"action": np.full((1, *policy.spec.action_shape), np.nan)}
    with served(policy, limits={"low": 0}) as server:
        monkeypatch.setattr(trackway.Policy, "predict", lambda *_: nan)
        with pytest.raises(RuntimeError, match="not finite"):
            openpi_client(server).infer(STATE)
    policy.reset()
    with pytest.raises(TrackwayError, match="not finite"):
        policy.act(STATE)


def test_a_bad_request_gets_an_error_that_names_the_field_and_the_client_goes_on(policy_of):
    faults = {
        "lacks 'state'": {"state": None},
        "lacks 'top'": {"top": None},
        "'state' has shape \\[2, 3\\]": {"state": np.zeros((2, 3))},
        "'state' is not finite": {"state": np.array([0, np.nan, 0])},
        "'state' is not an array of numbers": {"state": "zero"},
        "'top' is float32": {"top": FRAME.astype(np.float32)},
        "'top' is uint8\\[0, 4, 3\\]": {"top": np.zeros((0, 4, 3), np.uint8)},
        "'top' has rows of different lengths": {"top": [[1], [1, 2]]},
        "'top' has shape \\[3, 24, 32\\].*channels_first": {"top": FRAME.transpose(2, 0, 1)},
        "trained with instructions.*`prompt`": {"prompt": None},
        "'prompt' is no text": {"prompt": 7},
        "'prompt' has over": {"prompt": "go " * 4000},
        "'history' must be a list": {"history": np.zeros(3)},
        "'real_time' must hold": {"real_time": {"delay": 1}},
        "needs the `flow` head": {"real_time": {"elapsed": 1, "delay": 1}},
    }
    with served(policy_of("camera")) as server:
        client = openpi_client(server)
        expected = client.infer(SEEN)["actions"]
        for message, fault in faults.items():
            with pytest.raises(RuntimeError, match=message):
                client.infer(SEEN | fault)
            np.testing.assert_array_equal(client.infer(SEEN)["actions"], expected)
        client._ws.send("hello")
        assert "Send a binary one" in client._ws.recv()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_refused_request_leaves_the_chunk_under_way(policy_of, monkeypatch):
    going_on = STATE | {"real_time": {"elapsed": 2, "delay": 1}}
    with served(policy_of("flow")) as server:
        clients = [openpi_client(server) for _ in range(2)]
        for client in clients:
            client.infer(STATE)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="not finite"):
            patch.setattr(
                trackway.Policy, "predict", lambda *_: {"action": np.full((1, 8, 2), np.nan)}
            )
            clients[0].infer(STATE)
        np.testing.assert_array_equal(*(client.infer(going_on)["actions"] for client in clients))


def test_an_episodes_start_ends_the_skill_under_way():
    with served(trackway.load_policy(ROOT / "tests/stored/v1/runs/spirl")) as server:
        actions = {}
        for starts, before in itertools.product((False, True), (-1, 1)):
            client = openpi_client(server)
            client.infer({"state": [before]})
            reply = client.infer({"state": [0.3], "episode_start": starts})
            actions[starts, before] = reply["actions"].item()
    assert actions[True, -1] == actions[True, 1] and actions[False, -1] != actions[False, 1]


def test_statistics_without_extremes_report_only_what_is_many_deviations_away():
    policy = trackway.load_policy(ROOT / "tests/stored/v1/runs/ppo")
    rows = {name: policy.statistics[f"observation/{name}"] for name in policy.observation_fields}
    with served(policy) as server:
        near, far = (
            openpi_client(server).infer(
                {k: np.add(v["mean"], n * np.array(v["std"])) for k, v in rows.items()}
            )
            for n in (2, 20)
        )
    assert "warnings" not in near and "far_outside/proprioception" in far["warnings"]


def test_a_fault_in_the_history_is_placed_there(policy_of):
    with (
        served(policy_of("flow")) as server,
        pytest.raises(RuntimeError, match=r"In 'history'.*lacks 'state'"),
    ):
        openpi_client(server).infer(STATE | {"history": [{}]})


def test_a_failure_of_the_server_is_logged_and_no_traceback_is_sent(policy_of, monkeypatch, caplog):
    with served(policy_of("state")) as server:
        client = openpi_client(server)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError) as sent:
            patch.setattr(Session, "answer", lambda *_: {}["/secret/path"])
            client.infer(STATE)
        assert client.infer(STATE)["actions"].shape == (4, 2)
    assert "/secret/path" in caplog.text
    assert str(sent.value).endswith("\nThe server failed on this request. Its log has the cause.")


def test_a_goal_comes_with_each_request(policy_of):
    policy, goal = policy_of("goal"), np.float32([1, 0, -1])
    with served(policy) as server:
        client = openpi_client(server)
        actions = [
            client.infer(STATE | {"goal": form})["actions"] for form in (goal, {"state": goal})
        ]
        with pytest.raises(RuntimeError, match="lacks 'goal'"):
            client.infer(STATE)
    np.testing.assert_array_equal(actions, [chunk_for(policy, STATE, goal=goal)] * 2)


def test_a_state_far_outside_the_data_is_answered_and_reported(policy_of):
    with served(policy_of("state")) as server:
        client = openpi_client(server)
        near, far = (client.infer({"state": [0, value, 0]}) for value in (3.0, np.degrees(1)))
    assert "warnings" not in near and far["actions"].shape == (4, 2)
    assert far["warnings"]["far_outside/state"].startswith("'state'[1] is 57.3, far outside")


def test_commands_are_held_to_their_limits_to_the_last_bit(policy_of):
    policy = policy_of("state")
    free = chunk_for(policy, STATE)
    low = float(np.median(free[:, 0].astype(float))) + 1e-12
    with served(policy, limits={"low": [low, None], "high": "99,null"}) as server:
        reply = openpi_client(server).infer(STATE)
    np.testing.assert_allclose(reply["actions"], np.maximum(free, [low, -99]), 1e-6)
    assert reply["actions"].astype(float)[:, 0].min() >= low
    assert "columns [0]" in reply["warnings"]["limits"]


def test_a_dict_of_actions_is_joined_and_an_integer_stays_one(policy_of):
    with (
        served(policy_of("parts")) as parts,
        served(policy_of("choices"), limits={"low": 7.5}) as choices,
    ):
        joined, integers = (
            openpi_client(server).infer(STATE)["actions"] for server in (parts, choices)
        )
    chunk = chunk_for(policy_of("parts"), STATE)
    assert parts.metadata["action_fields"] == [["arm", 2], ["grip", 1]]
    np.testing.assert_array_equal(joined, np.column_stack([chunk["arm"], chunk["grip"]]))
    assert integers.dtype.kind == "i" and integers.tolist() == [[8]] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fields": {"stat": "x"}}, r"`fields\.stat` is no field.*It has: state"),
        ({"fields": {"state": {"key": "x", "rotated": True}}}, "Only a camera"),
        ({"default_prompt": "go"}, "reads no instructions"),
        ({"default_prompt": " "}, "is blank"),
        ({"chunk_length": 5}, "the policy gives 4"),
        ({"limits": {"low": [1, 2, 3]}}, "has 3 values, and an action 2"),
        ({"limits": {"low": 1, "high": 0}}, "no command is allowed"),
    ],
)
def test_settings_that_do_not_fit_the_policy_are_refused_at_the_start(policy_of, settings, message):
    with pytest.raises(TrackwayError, match=message), served(policy_of("state"), **settings):
        pass


def test_a_key_guards_the_policy_but_not_the_health_check(policy_of):
    with served(policy_of("state"), api_key="sesame") as server:
        for key in (None, "sesam", "sésame"):
            with pytest.raises(InvalidStatus, match="401"):
                openpi_client(server, api_key=key)
        assert openpi_client(server, api_key="sesame").infer(STATE)["actions"].shape == (4, 2)
        probe = http.client.HTTPConnection("127.0.0.1", server.port)
        probe.request("GET", "/healthz")
        response = probe.getresponse()
        assert (response.status, response.read()) == (200, b"OK\n")


def test_a_web_page_is_refused(policy_of):
    with served(policy_of("state")) as server, pytest.raises(InvalidStatus, match="403"):
        connect(server.url, origin="http://localhost:9")


def test_a_message_over_the_limit_and_a_client_too_many_are_told_why(policy_of):
    with served(policy_of("state"), max_message_bytes=1000, max_clients=2) as server:
        greedy, modest = openpi_client(server), openpi_client(server)
        with pytest.raises(ConnectionClosed, match="max_clients"):
            openpi_client(server)
        with pytest.raises(ConnectionClosed, match=r"1009.*limit of 1000 bytes"):
            greedy.infer(STATE | {"padding": np.zeros(1000)})
        assert modest.infer(STATE)["actions"].shape == (4, 2)


def test_two_large_frames_fit_the_default_limit(policy_of):
    frames = dict.fromkeys(("top", "wrist"), np.zeros((480, 640, 3), np.uint8))
    with served(policy_of("camera")) as server:
        assert openpi_client(server).infer(SEEN | frames)["actions"].shape == (4, 1)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "0", "192.0.2.1"])
def test_only_loopback_is_served_without_a_key_or_a_flag(host, monkeypatch):
    """Nothing is bound: the run does not exist."""
    monkeypatch.delenv("TRACKWAY_API_KEY", raising=False)
    with pytest.raises(TrackwayError, match=r"Other machines can reach.*--no-api-key"):
        cli.run(["serve", "nowhere", "--host", host])
    with pytest.raises(TrackwayError, match="--api-key is empty"):
        cli.run(["serve", "nowhere", "--host", host, "--api-key", ""])
    for flags in (["--no-api-key"], ["--api-key", "k"]):
        with pytest.raises(TrackwayError, match="nowhere does not exist"):
            cli.run(["serve", "nowhere", "--host", host, *flags])
    assert address_to_bind("127.0.0.2", 0, False) == (socket.AF_INET, "127.0.0.2")


def test_a_port_in_use_is_named(run_of):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(TrackwayError, match=f"Cannot listen on 127.0.0.1, port {port}"):
            cli.run(["serve", str(run_of("state")), "--port", str(port)])


@pytest.mark.long
def test_the_command_serves_on_loopback_until_it_is_terminated(run_of, monkeypatch):
    monkeypatch.setenv("TRACKWAY_API_KEY", "sesame")
    flags = ["--port", "0", "--config.fields.state=qpos", "--config.execution.denoising_steps=1"]
    command = [BIN / "trackway", "serve", run_of("flow"), *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            assert lines[:2] == [
                "Requests hold state [3].\n",
                "Replies hold actions [8, 2] at 10 Hz.\n",
            ]
            host, port = lines[2].split()[-1].rsplit(":", 1)
            assert host == "ws://127.0.0.1"
            client = WebsocketClientPolicy(host, int(port), "sesame")
            actions = client.infer({"qpos": STATE["state"], "history": []})["actions"]
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0 and process.stderr.read() == ""
    policy = trackway.load_policy(run_of("flow"), execution={"denoising_steps": 1})
    np.testing.assert_array_equal(actions, chunk_for(policy, STATE))
