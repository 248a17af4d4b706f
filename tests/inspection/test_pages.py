"""The pages, in a real browser where Chromium and its driver are on the PATH."""

import json

import numpy as np
import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import trackway
from tests.support import demo, make_dataset, smooth_frames, solid
from tests.support.commands import page_content, pixels, trackway_prints
from tests.support.lerobot import painted, read_painted


@pytest.fixture
def browser(chromium):
    yield chromium
    # A script error, or anything that the page tried to load, would be logged.
    assert chromium.get_log("browser") == []


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.get_attribute("textContent") for element in find(browser, selector)]


def test_cameras_and_plots_move_together(browser, tmp_path):
    """Step n shows n in both cameras, and has the state (n, -n) and the action 2n."""
    steps = np.arange(500.0)[:, None]
    cameras = {name: [painted(n, number) for n in range(500)] for number, name in enumerate("ab")}
    episode = {"obs": {"state": steps * [1, -1], **cameras}, "actions": 2 * steps}
    trackway_prints(
        "inspect", make_dataset(tmp_path / "d", [episode]), "--html", tmp_path / "d.html"
    )
    browser.get((tmp_path / "d.html").as_uri())

    def shown_step():
        step = int(texts(browser, "#position")[0].split()[1])
        frames = [
            read_painted(pixels(own.get_attribute("src"))) for own in find(browser, ".cameras img")
        ]
        assert frames == [(step, 0), (step, 1)]
        assert texts(browser, ".reading") == [f"{2 * step}", f"[0] {step}", f"[1] {-step}"]
        cursors = [float(line.get_attribute("x1")) for line in find(browser, ".cursor")]
        assert cursors == pytest.approx([600 * step / 499] * 2)
        return step

    assert shown_step() == 0
    assert [own.get_property("naturalWidth") for own in find(browser, ".cameras img")] == [64, 64]
    find(browser, "input[type=range]")[0].send_keys(Keys.END)
    assert shown_step() == 499
    find(browser, ".plot svg")[1].click()
    middle = shown_step()
    assert middle == pytest.approx(250, abs=10)
    find(browser, "#own-scales")[0].click()
    assert shown_step() == middle
    find(browser, "#play")[0].click()
    WebDriverWait(browser, 20).until(
        lambda _: f"step {middle} " not in texts(browser, "#position")[0]
    )
    find(browser, "#play")[0].click()
    shown_step()


def test_findings_lead_to_their_episodes_and_text_stays_text(browser, planted, tmp_path):
    folder, episodes = planted
    trackway_prints("inspect", folder, "--html", tmp_path / "d.html")
    browser.get((tmp_path / "d.html").as_uri())
    find(browser, "[data-kind=outlier] a")[0].click()
    assert texts(browser, "#position") == ["step 5 of 40"] and "[1] 1000000" in texts(
        browser, ".reading"
    )
    # By the keyboard, since a click is aimed at a place and the page has just scrolled.
    find(browser, "[data-kind=non_finite] a")[0].send_keys(Keys.ENTER)
    assert "[2] not finite" in texts(browser, ".reading")
    Select(find(browser, "select")[0]).select_by_value("11")
    markup = episodes[11]["language_instruction"][0]
    assert texts(browser, "#instruction") == [markup] and markup in texts(browser, ".finding li")[0]
    assert len(find(browser, "img")) == 1 and browser.title.startswith("Trackway")
    assert (
        len(find(browser, "#values .histogram")) == 13
        and len(find(browser, "#deltas .histogram")) == 33
    )


def test_histograms_count_what_numpy_counts(tmp_path):
    state = np.float32([0, 0, 0, 1, 1, 3] * 20 + [1e6])[:, None]
    dataset = make_dataset(tmp_path / "d", [{"obs": {"state": state}}], scales=[2, 6])
    trackway_prints("inspect", dataset, "--html", tmp_path / "d.html")
    content = page_content(tmp_path / "d.html")
    assert dict(content["values"])["observation/state"] == {
        "low": 0,
        "high": 3,
        "counts": [60, 40, 0, 20],
        "outside": 1,
    }
    by_two, by_six = dict(content["deltas"])["observation/state"]
    assert by_two["counts"] == np.bincount(np.int64(state[2:-1] - state[:-3]).ravel() + 3).tolist()
    assert (by_six["counts"][0], content["lengths"][0][1]["low"]) == (114, 121)


def test_the_page_does_not_grow_with_the_dataset(tmp_path):
    sizes = []
    for name, count, steps in (("small", 12, 310), ("long", 12, 3_000), ("many", 240, 310)):
        episodes = [demo(steps, seed) for seed in range(count)]
        for episode in episodes[:12]:
            episode["actions"][7] = 1e6 if count > 12 else 0
        page = tmp_path / f"{name}.html"
        trackway_prints("inspect", make_dataset(tmp_path / name, episodes), "--html", page)
        sizes.append(page.stat().st_size)
    assert max(sizes) < 1.1 * sizes[0]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    arm = make_dataset(root / "arm", [demo(5, n, wrist=smooth_frames(5, seed=n)) for n in range(3)])
    cart = make_dataset(root / "cart", [demo(9, state=2, action=1, top=solid((255, 0, 0), 9))])
    return {
        "datasets": {"<b>arm": {"path": arm, "weight": 3}, "cart": {"path": cart}},
        "batch_size": 8,
        "n_obs": 2,
        "n_action": 3,
        "scales": [1, 4],
        "goal": {"horizon": 3},
        "images": {"wrist": [24, 24], "top": [16, 16]},
        "augment": {"scale_range": [0.5, 1], "brightness": 0.3},
    }


def test_the_mixtures_page_is_the_loaders_batch_value_for_value(browser, mixture, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"seed": 5, "data": mixture}))
    printed = trackway_prints(
        "mix", tmp_path / "c.json", "--html", tmp_path / "m.html", "--batch", 3
    )
    assert "75.0%" in printed
    batch = trackway.load(mixture | {"seed": 5}).batch(3)
    browser.get((tmp_path / "m.html").as_uri())
    assert texts(browser, ".bar div") == [
        "<b>arm 75.0%",
        "cart 25.0%",
        "<b>arm 6 rows",
        "cart 2 rows",
    ]
    cards = find(browser, ".card")
    assert len(cards) == 8
    for row in (int(batch["dataset_id"].argmin()), int(batch["dataset_id"].argmax())):
        cards[row].click()
        assert (
            f"episode {batch['episode_id'][row]}, step {batch['step_id'][row]}"
            in texts(browser, "#row h3")[0]
        )
        cells = find(browser, "[data-key=action] td")
        values = np.float32([cell.get_attribute("title") for cell in cells])
        np.testing.assert_array_equal(values, batch["action"][row].ravel())
        is_real = ["masked" not in cell.get_attribute("class") for cell in cells]
        assert is_real == batch["action_mask"][row].ravel().tolist()
        for camera, frames in batch["observation"]["image"].items():
            shown = find(browser, f"[data-key='observation/image/{camera}'] img")
            np.testing.assert_array_equal(
                [pixels(own.get_attribute("src")) for own in shown], frames[row]
            )


@pytest.mark.parametrize("prefix", ["", "data."])
@pytest.mark.parametrize("is_a_trainers", [False, True])
def test_mix_applies_every_setting_or_refuses_it(mixture, tmp_path, prefix, is_a_trainers):
    (tmp_path / "c.json").write_text(json.dumps({"data": mixture} if is_a_trainers else mixture))
    command = "mix", tmp_path / "c.json", "--html", tmp_path / "m.html"
    trackway_prints(*command, f"--config.{prefix}batch_size=4")
    assert dict(page_content(tmp_path / "m.html")["arrays"])["action"] == "float32[4, 3, 2]"
    with pytest.raises(trackway.TrackwayError, match="Did you mean 'n_obs'"):
        trackway_prints(*command, f"--config.{prefix}nobs=3")


@pytest.mark.long
def test_augmentation_left_to_the_accelerator_is_shown_applied(mixture, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(mixture))
    trackway_prints(
        "mix", tmp_path / "c.json", "--html", tmp_path / "m.html", "--config.augment.on_device=true"
    )
    expected = trackway.load(mixture).batch(0)["observation"]["image"]["wrist"]
    for row in page_content(tmp_path / "m.html")["rows"]["shown"]:
        frames, is_present = next(
            own[1:] for own in row["cameras"] if own[0] == "observation/image/wrist"
        )
        if is_present:
            np.testing.assert_allclose(
                [pixels(own) for own in frames], expected[row["row"]], atol=3
            )


def test_a_trimmed_episode_is_shown_at_its_stored_steps(browser, planted, tmp_path):
    (edits := tmp_path / "edits.json").write_text('{"episodes": {"2": {"keep": [3, 33]}}}')
    trackway_prints("inspect", planted[0], "--edits", edits, "--html", tmp_path / "d.html")
    browser.get((tmp_path / "d.html").as_uri())
    assert "trim 1 by 10 steps" in texts(browser, "#splits .note")[0]
    find(browser, "[data-kind=outlier] a")[0].click()
    assert texts(browser, "#position") == ["step 5 of 3 to 32"]
    assert "[1] 1000000" in texts(browser, ".reading")
    assert float(find(browser, ".cursor")[0].get_attribute("x1")) == pytest.approx(600 * 2 / 29)


def test_the_mixtures_page_shows_a_value_goal(mixture, tmp_path):
    config = mixture | {"value_goal": {"horizon": 2}}
    (tmp_path / "c.json").write_text(json.dumps(config))
    trackway_prints("mix", tmp_path / "c.json", "--html", tmp_path / "m.html")
    rows = page_content(tmp_path / "m.html")["rows"]
    at = [key for key, _ in rows["tables"]].index("value_goal/state")
    shown = np.float32([row["values"][at][0] for row in rows["shown"]])
    np.testing.assert_array_equal(shown, trackway.load(config).batch(0)["value_goal"]["state"])
