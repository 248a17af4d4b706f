"""Saving changes, and refusing those that would lose another's or that another site sends."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import trackway
from trackway.data.storage.edits import Edits
from trackway.viewer.server import IDENTITY_HEADER


def saved(path):
    return json.loads(path.read_text())["episodes"]


def write_by_hand(path, episodes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"episodes": episodes}))


def test_viewing_writes_nothing_and_the_loader_reads_what_editing_writes(view, arm, tmp_path):
    folder = shutil.copytree(arm, tmp_path / "arm")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    client = view(folder, edits=None).scan()
    client.frames(0)
    assert set(folder.iterdir()) == set(files)

    for row in range(1, 8):
        client.edit(row, exclude=True)
    client.edit(0, keep=[5, 9], instruction="wave")
    assert {path: path.read_bytes() for path in files} == files
    assert set(folder.iterdir()) - set(files) == {folder / "edits.json"}
    flag = client.get("dataset")["training_flag"]
    assert flag == f"--config.data.datasets.arm.edits={folder / 'edits.json'}"
    dataset = {"path": folder, "edits": flag.split("=")[1]}
    batch = trackway.load({"datasets": {"arm": dataset}, "batch_size": 16}).batch(0)
    assert set(batch["episode_id"]) == {0} and set(batch["step_id"]) == {5, 6, 7, 8}


def test_a_read_only_datasets_edits_go_to_the_working_folder(view, arm, tmp_path, monkeypatch):
    folder = shutil.copytree(arm, tmp_path / "data" / "arm")
    folder.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    view(folder, edits=None).edit(2, note="odd")
    folder.chmod(0o755)
    assert saved(tmp_path / "arm-edits.json") == {"2": {"note": "odd"}}


def test_what_changed_on_disk_is_kept_shown_and_reported(view, arm, edits):
    client = view(arm)
    client.edit(1, exclude=True)
    write_by_hand(edits, {"5": {"labels": ["theirs"], "note": "by hand"}})
    client.edit(2, note="mine")
    assert saved(edits) == {"2": {"note": "mine"}, "5": {"labels": ["theirs"], "note": "by hand"}}
    assert client.ids(state="edited") == [2, 5] and client.ids(label="theirs") == [5]
    assert client.get("status")["edits"]["reloads"] == 1


@pytest.mark.parametrize("other", ["page", "viewer", "text editor"])
def test_a_change_to_an_episode_that_changed_meanwhile_is_refused(view, arm, edits, other):
    client = view(arm)
    if other == "text editor":
        write_by_hand(edits, {"4": {"note": "theirs"}})
    else:
        (client if other == "page" else view(arm)).edit(4, note="theirs")
    content = edits.read_bytes()
    response = client.put(4, {}, {"exclude": True})
    assert response.status_code == 409 and "Episode 4 was changed" in response.json()["error"]
    assert edits.read_bytes() == content
    client.edit(4, exclude=True)
    assert saved(edits) == {"4": {"exclude": True, "note": "theirs"}}


def test_a_file_that_changes_in_the_midst_of_saving_is_left_alone(view, arm, edits, monkeypatch):
    def as_text(self, original=Edits.as_text):
        write_by_hand(edits, {"7": {"exclude": True}})
        return original(self)

    client = view(arm)
    monkeypatch.setattr(Edits, "as_text", as_text)
    assert client.put(4, {}, {"exclude": True}).status_code == 409
    assert saved(edits) == {"7": {"exclude": True}}


def test_a_file_that_someone_broke_is_left_alone_until_it_is_repaired(view, arm, edits):
    client = view(arm)
    client.edit(1, exclude=True)
    edits.write_text('{"episodes": {"1": ')
    assert "cannot be read as JSON" in client.put(2, {}, {"exclude": True}).json()["error"]
    assert "cannot be read as JSON" in client.get("status")["edits"]["error"]
    assert edits.read_text() == '{"episodes": {"1": ' and client.ids(state="excluded") == [1]
    write_by_hand(edits, {})
    client.edit(2, exclude=True)
    assert client.ids(state="excluded") == [2] and client.get("status")["edits"]["error"] is None


def test_a_full_disk_loses_nothing(view, arm, edits, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    client = view(arm)
    client.edit(1, exclude=True)
    monkeypatch.setattr(os, "fsync", fail)
    response = client.put(2, {}, {"exclude": True})
    assert response.status_code == 503 and "No space" in response.json()["error"]
    assert list(saved(edits)) == ["1"] and client.ids(state="excluded") == [1]
    assert list(edits.parent.iterdir()) == [edits]


def test_changes_that_arrive_together_are_all_saved_and_may_be_sent_twice(view, arm, edits):
    client = view(arm)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: client.put(n % 10, {}, {"note": f"n{n % 10}"}), range(20))
    assert {reply.status_code for reply in replies} == {200}
    assert saved(edits) == {str(n): {"note": f"n{n}"} for n in range(10)}


@pytest.mark.parametrize(
    "after",
    [{"keep": [5, 41]}, {"keep": [5, 5]}, {"keep": [-1, 5]}, {"exclud": True}, {"note": "\ud83d"}],
)
def test_an_impossible_edit_is_refused(view, arm, edits, after):
    body, kind = json.dumps({"before": {}, "after": after}), {"Content-Type": "application/json"}
    assert view(arm).http.put("/api/episodes/0/edit", content=body, headers=kind).status_code == 400
    assert not edits.exists()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.org"},
        {"Origin": "http://127.0.0.1:9999"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.org:8100", "Origin": "http://example.org:8100"},
        {"Host": "127.0.0.1.example.org"},
    ],
)
def test_another_sites_page_can_neither_read_nor_change(view, arm, edits, headers):
    http, change = view(arm).http, {"before": {}, "after": {"exclude": True}}
    assert http.put("/api/episodes/0/edit", json=change, headers=headers).status_code == 403
    assert http.get("/api/episodes/0", headers=headers).status_code == 403
    assert http.get("/", headers=headers).status_code == (403 if "Host" in headers else 200)
    assert not edits.exists()


def test_a_change_needs_json_and_the_identity_of_this_dataset_and_file(view, arm, edits, tmp_path):
    http, change = view(arm).http, {"before": {}, "after": {"exclude": True}}
    path, other = "/api/episodes/0/edit", view(arm, tmp_path / "other.json").viewer.identity
    as_a_form = {"Content-Type": "text/plain"}
    assert http.put(path, content=json.dumps(change), headers=as_a_form).status_code == 403
    assert http.put(path, json=change, headers={IDENTITY_HEADER: other}).status_code == 412
    assert http.get("/api/episodes/0", headers={IDENTITY_HEADER: other}).status_code == 412
    del http.headers[IDENTITY_HEADER]
    assert http.put(path, json=change).status_code == 412
    assert not edits.exists()


def test_a_port_that_ssh_forwards_works(view, arm, edits):
    headers = {
        "Host": "localhost:9",
        "Origin": "http://localhost:9",
        "Sec-Fetch-Site": "same-origin",
    }
    change = {"before": {}, "after": {"exclude": True}}
    view(arm).http.put("/api/episodes/0/edit", json=change, headers=headers)
    assert saved(edits) == {"0": {"exclude": True}}


def test_every_reply_forbids_framing_and_other_sources(view, arm):
    http = view(arm).http
    for path in ("/", "/static/main.js", "/plotly/plotly.min.js", "/api/dataset"):
        response = http.head(path)
        policy = dict(
            p.split(" ", 1) for p in response.headers["Content-Security-Policy"].split("; ")
        )
        assert response.status_code == 200 and "Access-Control-Allow-Origin" not in response.headers
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert policy["script-src"] == policy["connect-src"] == "'self'"
    assert http.get("/static/%2e%2e/server.py").status_code == 404
