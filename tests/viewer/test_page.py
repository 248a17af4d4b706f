"""The page, in a real browser where Chromium and its driver are on the PATH."""

import contextlib
import http.server
import json
import threading

import numpy as np
import pytest
from selenium.common import StaleElementReferenceException, TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from tests.support.commands import pixels, trackway_prints
from tests.support.lerobot import read_painted
from tests.viewer import rlds
from tests.viewer.rlds import MARKUP
from trackway.viewer import server

pytestmark = pytest.mark.long


class Page:
    def __init__(self, browser, client, url):
        self.browser, self.client, self.url = browser, client, url

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.checkVisibility()).map((node) => node.textContent)"""
        return self.browser.execute_script(script, selector)

    def press(self, *keys, holding=None):
        actions = ActionChains(self.browser)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def until(self, read, expected):
        wait = WebDriverWait(self.browser, 60, 0.05, [StaleElementReferenceException])
        try:
            wait.until(lambda _: read() == expected)
        except TimeoutException:
            assert read() == expected

    def shows(self, selector, *texts):
        self.until(lambda: self.texts(selector), list(texts))

    def says(self, selector, part):
        self.until(lambda: part if part in (text := " ".join(self.texts(selector))) else text, part)

    def saves(self, episodes):
        path = self.client.viewer.editor.path
        self.until(lambda: path.exists() and json.loads(path.read_text())["episodes"], episodes)

    def shares(self, selector):
        """Where each element begins and ends, as shares of its track."""
        script = """return [...document.querySelectorAll(arguments[0])].map((node) => {
            const [box, track] = [node, node.parentNode].map((n) => n.getBoundingClientRect());
            return [box.left, box.right].map((x) => (x - track.left) / track.width);
        })"""
        return np.array(self.browser.execute_script(script, selector))


@contextlib.contextmanager
def serving(viewer, port=0):
    with server.listen(port) as listener:
        running = server.make_server(viewer)
        thread = threading.Thread(target=running.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread.start()
        try:
            yield url
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture
def visit(chromium, view):
    with contextlib.ExitStack() as stack:

        def start(path, episode=0, scan=True, **options):
            client = view(path, **options)
            page = Page(chromium, client.scan() if scan else client, None)
            page.server = stack.enter_context(contextlib.ExitStack())
            page.url = page.server.enter_context(serving(client.viewer))
            chromium.get(f"{page.url}#episode={episode}")
            page.shows("#title", f"Episode {episode}")
            return page

        yield start
        chromium.get("about:blank")
    # A script error, or a breach of the page's policy, is logged. So is a refusal that a test provokes.
    assert [entry for entry in chromium.get_log("browser") if entry["source"] != "network"] == []


def test_cameras_plots_and_values_move_together(visit, arm):
    def check(step):
        page.shows("#position", f"Step {step} · {step / 20:.2f} s")
        action = "none" if step == 39 else str(2 * step)  # The last is a filler.
        page.shows(".value", str(step), str(-step), "4", action)
        script = "return [...document.querySelectorAll('canvas')].map((c) => c.toDataURL())"
        front, wrist, depth = map(pixels, page.browser.execute_script(script))
        assert [read_painted(front), read_painted(wrist)] == [(step, 0), (step, 1)]
        assert depth[2, 2].max() < 30 < depth[2, 12].max()
        np.testing.assert_allclose(
            page.shares(".cursor")[:, 0], [(step + 0.5) / 40] * 3, atol=0.004
        )

    page = visit(arm, 4)
    check(0)
    page.press(Keys.END)
    check(39)
    page.press(Keys.LEFT, Keys.LEFT, holding=Keys.SHIFT)
    page.press(Keys.RIGHT)
    check(20)
    track = page.find(".plot .track")
    actions = ActionChains(page.browser).click_and_hold(track)
    actions.move_by_offset(round(track.size["width"] * 13.5 / 40), 0).release().perform()
    check(33)
    # The cursor crosses each line where plotly drew that step.
    gap = """const [dot, cursor] = ['.trace .point:nth-child(34)', '.plot .cursor']
        .map((s) => document.querySelector(s).getBoundingClientRect());
        return Math.abs(dot.x + dot.width / 2 - cursor.x)"""
    assert page.browser.execute_script(gap) < 1.5
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert loaded and all(entry["name"].startswith(page.url) for entry in loaded)


def test_frames_and_values_do_not_wait_for_the_plotting_library(visit, arm, monkeypatch, tmp_path):
    (tmp_path / "plotly.min.js").write_text("document.body.append('It never starts')")
    monkeypatch.setattr(server, "_plotly_folder", lambda: tmp_path)
    page = visit(arm, 4)
    page.says("body", "It never starts")
    page.press(Keys.RIGHT)
    page.shows(".value", "1", "-1", "4", "2")
    assert page.browser.execute_script("return document.querySelector('canvas').width") > 0
    starts = """return ['/frames/0', '/plotly.min.js'].map((end) =>
        performance.getEntriesByType('resource').find(({ name }) => name.endsWith(end)))"""
    frames, library = page.browser.execute_script(starts)
    assert frames["responseEnd"] <= library["startTime"]


def test_playing_follows_the_timestamps_and_stops_at_the_trim(visit, tmp_path):
    def at(seconds, step):
        page.browser.execute_async_script(
            "window.now = 1000 * arguments[0]; requestAnimationFrame(() => setTimeout(arguments[1]))",
            seconds,
        )
        page.says("#position", f"Step {step} ")

    columns = rlds.arm_episode(0, 8) | {"timestamp": np.float64([0, 1, 2, 9, 10, 11, 12, 13]) / 10}
    page = visit(rlds.write(tmp_path / "d", {"train": [columns]}))
    page.client.edit(0, keep=[0, 7])
    page.says("#marks", "keeps steps 0 to 6")
    page.shows("#rate", "10 Hz")
    page.says("#position", "Step 0 ")
    page.browser.execute_script("window.now = 0; performance.now = () => window.now")
    page.press(" ")
    page.shows("#play", "Pause")
    for seconds, step in (0.15, 1), (0.85, 2), (0.95, 3):
        at(seconds, step)
    Select(page.find("#speed")).select_by_value("2")
    at(1.05, 5)
    at(2, 6)
    page.shows("#play", "Play")


def test_keys_typed_ahead_edit_the_right_episodes_and_undo_walks_back(visit, arm):
    page = visit(arm)
    page.press("xj", Keys.RIGHT * 5, "i", Keys.RIGHT * 9, "o", "jlx-ray\n", "jl\nrwave\nnodd\n")
    edited = {
        "0": {"exclude": True},
        "1": {"keep": [5, 15]},
        "2": {"labels": ["x-ray"]},
        "3": {"instruction": "wave", "labels": ["x-ray"], "note": "odd"},
    }
    page.saves(edited)
    page.shows("#said", "wave")
    page.shows("li.excluded .id", "0")
    page.press("uuuu")
    page.shows("#title", "Episode 2")
    page.press("z", holding=Keys.CONTROL)
    page.saves({"0": {"exclude": True}, "1": {"keep": [5, 39]}})
    page.press("U")
    page.says("#marks", "keeps steps 5 to 14")
    expected = [[0, 5 / 39], [15 / 39, 1]]
    np.testing.assert_allclose(page.shares("#timeline .trimmed"), expected, atol=0.004)
    page.until(lambda: len(page.shares(".plot .trimmed")), 4)
    page.press("UUUU")
    page.saves(edited)
    page.press("n", Keys.DELETE, Keys.ESCAPE, "l\nkkc")
    page.saves({"0": edited["0"], "2": edited["2"], "3": {"instruction": "wave", "note": "odd"}})


def test_an_empty_instruction_restores_the_stored_one(visit, arm):
    page = visit(arm)
    page.press("rwave\n")
    page.shows("#said", "wave")
    page.press("r")
    page.until(lambda: page.find("#answer").get_property("value"), "wave")
    page.press(Keys.DELETE, "\n")
    page.saves({})
    page.shows("#said", "open the drawer")


def test_search_and_filters_choose_what_the_keys_walk_through(visit, arm):
    page = visit(arm)
    page.press("/tür\n")
    page.shows("#episodes .id", "1", "4", "7")
    page.shows("#title", "Episode 1")
    Select(page.find("#state")).select_by_visible_text("Not excluded")
    page.press("xjx")
    page.saves({"1": {"exclude": True}, "4": {"exclude": True}})
    page.press("/", Keys.DELETE, Keys.ESCAPE)
    page.shows("#count", "8 of 10")
    page.until(lambda: "Values that are not finite (1)" in page.find("#finding").text, True)
    Select(page.find("#finding")).select_by_value("=non_finite")
    page.shows("#episodes .id", "3")
    page.find("#episodes li").click()
    page.says("#findings", "step 7")
    page.press("f")
    page.shows(".value", "7", "nan", "3", "14")
    assert abs(page.shares("#timeline .mark")[:, 0] - 7.5 / 37).min() < 0.004


def test_a_filter_says_that_it_is_partial_until_the_scan_is_done(visit, arm, cache):
    page = visit(arm, scan=False, extent="none")
    page.shows("#findings li", "Not examined.")
    page.shows("#partial")
    page.press("/drawer\n")
    page.shows("#partial", "Partial: only 1 of 10 episodes have been read.")
    page.shows("#episodes .id", "0")
    page.client.viewer.scan.start()
    page.find("#scan-buttons button:last-child").click()
    page.shows("#scan", "Every episode has been examined.")
    page.shows("#partial")
    page.shows("#episodes .id", "0", "3", "6", "9")


def test_a_change_that_meets_anothers_waits_until_the_user_decides(visit, arm, edits):
    page = visit(arm)
    page.shows("#summary", "Episodes: none changed")
    page.press("n")
    page.shows("#question", "Note on episode 0")
    edits.parent.mkdir()
    edits.write_text('{"episodes": {"0": {"labels": ["theirs"]}}}')
    page.press("mine\n")
    page.says("#alerts", "Not saved, episode 0: note “mine”. Episode 0 was changed meanwhile")
    page.shows("#marks .chip", "theirs")
    page.says("#alerts", "was changed by another program")
    page.saves({"0": {"labels": ["theirs"]}})
    page.find("#alert-unsaved-0 button").click()
    page.saves({"0": {"labels": ["theirs"], "note": "mine"}})
    page.shows("#alert-unsaved-0")


def test_a_change_outlasts_a_restart_of_the_server(visit, view, arm):
    page = visit(arm)
    page.shows(".plot:not(.stale) b", "observation/state", "action")
    page.server.close()
    page.press("x")
    page.says("#alerts", "Not saved, episode 0: exclude. The viewer does not answer.")
    page.says("#alert-server", "does not answer")
    page.server.enter_context(serving(view(arm).viewer, int(page.url.split(":")[2][:-1])))
    page.shows("#alert-server")
    page.find("#alert-unsaved-0 button").click()
    page.saves({"0": {"exclude": True}})


def test_text_from_the_data_and_the_edits_stays_text(visit, tmp_path):
    key = f"observation/{MARKUP.replace('/', '')}"
    columns = rlds.arm_episode(2, 5) | {"file_path": MARKUP, key: np.full(5, np.nan, np.float32)}
    columns[f"{key} camera"] = columns["observation/front"]
    folder = rlds.write(tmp_path / "<img src=x>", {"train": [columns]}, names={key: [MARKUP]})
    page = visit(folder)
    page.press(f"l{MARKUP}\nn{MARKUP}\nr{MARKUP}!\n")
    page.shows("#said", f"{MARKUP}!")
    for selector in ("#about", "#marks", "#episodes", ".legend", "#saved", "#label"):
        page.says(selector, MARKUP)
    for selector in (".plot header", "figcaption", "#findings", "#fields"):
        page.says(selector, key.removeprefix("observation/"))
    page.until(lambda: len(page.texts(".plot:not(.stale)")) > 0, True)
    assert page.browser.find_elements(By.CSS_SELECTOR, "img, body script") == []
    assert page.browser.title == "<img src=x> · Trackway"


def test_another_sites_page_can_neither_change_nor_frame_the_viewer(visit, arm, edits, tmp_path):
    page = visit(arm)
    (tmp_path / "index.html").write_text(f"<iframe src='{page.url}'></iframe>")

    class Site(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

    script = """const [url, identity, done] = arguments;
        const body = JSON.stringify({before: {}, after: {exclude: true}});
        const headers = {"Content-Type": "application/json", "Trackway-Viewer": identity};
        fetch(url + "api/episodes/0/edit", {method: "PUT", body, headers})
            .then((reply) => done(reply.status), () => done("blocked"))"""
    arguments = script, page.url, page.client.viewer.identity
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        page.browser.get(f"http://127.0.0.1:{site.server_port}/")
        site.shutdown()
    assert page.browser.execute_async_script(*arguments) == "blocked" and not edits.exists()
    page.browser.switch_to.frame(0)
    assert page.browser.find_elements(By.ID, "search") == []
    page.browser.get(page.url)
    page.browser.get_log("browser")
    assert page.browser.execute_async_script(*arguments) == 200


def test_a_long_wide_episode_shows_exact_values_and_zooms(visit, tmp_path):
    steps = np.arange(100_000, dtype=np.float32)
    columns = {"observation": np.add.outer(steps, np.arange(70, dtype=np.float32)), "action": steps}
    page = visit(rlds.write(tmp_path / "d", {"train": [columns]}, indexed=False), scan=False)
    page.shows("#rate", "Rate unknown, plays at 10 Hz")
    page.press(Keys.END, Keys.LEFT)
    page.shows(".value", *(str(99_998 + column) for column in range(12)), "99998")
    page.find(".plot input").send_keys(Keys.CONTROL, "a", Keys.NULL, "68\n")
    page.shows(".legend .name", "[68]", "[69]", "value")
    page.shows(".value", "100066", "100067", "99998")
    page.press("+" * 13)
    plotted = "return document.querySelector('.lines').data.map((line) => line.x)"
    page.until(lambda: page.browser.execute_script(plotted), [list(range(99_984, 100_000))] * 2)


def test_the_keys_cross_pages_and_pass_damaged_episodes(visit, tmp_path):
    episodes = [{"action": np.full(2, n, np.float32)} for n in range(120)]
    folder = rlds.write(tmp_path / "d", {"train": episodes}, per_shard=100, indexed=False)
    rlds.flip_a_byte(folder / "d-train.tfrecord-00001-of-00002", 20)
    page = visit(folder, 99)
    page.press("jx")
    page.says("#error", "is damaged")
    page.saves({"100": {"exclude": True}})
    page.press("j")
    page.shows(".value", "101")
    page.shows("[aria-current=true] .id", "101")
    page.press("kk")
    page.shows("[aria-current=true] .id", "99")
    page.press("?")
    page.says("#help", "Exclude, or include again")
    page.find("#help button").click()
    page.press("j")
    page.shows("#title", "Episode 100")


def test_one_key_trims_the_idle_ends_as_inspect_would(visit, tmp_path):
    def episode(seed, rest=0):
        time = np.clip(np.arange(100 + 2 * rest) - rest, 0, 99)[:, None]
        state = np.float32(np.sin(0.05 * time + seed + np.arange(3)))
        return {"observation/state": state, "action": np.float32(np.cos(0.05 * time + seed))}

    episodes = [episode(0, rest=60), *map(episode, range(1, 12))]
    page = visit(folder := rlds.write(tmp_path / "d", {"train": episodes}))
    page.press("t")
    trackway_prints("inspect", folder, "--write-edits", proposed := tmp_path / "proposed.json")
    keep = json.loads(proposed.read_text())["episodes"]["0"]["keep"]
    np.testing.assert_allclose(keep, [60, 160], atol=3)
    page.saves({"0": {"keep": keep}})
    page.press("jt")
    page.shows("#saved", "It has no idle end to trim.")
