"""The viewer in a real browser, at 1,000 and at 100,000 episodes: `python -m benchmarks.viewer`."""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from benchmarks import scale, workload
from benchmarks.browser import has_chromium, start_chromium
from benchmarks.harness import TRACKWAY_COMMAND, isolated, print_machine, print_table, private_bytes
from benchmarks.slow_bucket import bucket
from trackway.viewer.examiner import Examiner
from trackway.viewer.viewer import Viewer

SIZES, SHARD_EPISODES, FPS = (1_000, 100_000), 100, 30
OPENED, LATENCY = 20, 0.05

# `painted(check)` gives the page's clock once `check()` holds and that frame has been drawn.
WATCH = """
window.$ = (selector) => document.querySelector(selector);
window.painted = (check) => new Promise((resolve) => {
  const look = () => check() ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
  requestAnimationFrame(look);
});
window.hasEpisode = (id) => $("#title")?.textContent === `Episode ${id}` && $("canvas").width > 0
  && [...document.querySelectorAll(".plot.stale:not([hidden])")]
    .every((plot) => plot.getBoundingClientRect().top > $("#details").getBoundingClientRect().bottom);
window.arrivals = Promise.all([painted(() => $("#episodes li")), painted(() => hasEpisode(0))]);
window.visit = async (id) => {
  await new Promise((resolve) => setTimeout(resolve, 600));  // so that any scan is at work again
  const start = performance.now();
  location.hash = `episode=${id}`;
  return (await painted(() => hasEpisode(id))) - start;
};
window.choose = async (id, value) => {
  const [start, before] = [performance.now(), $("#episodes .id").textContent];
  $(id).value = value;
  $("#sort").dispatchEvent(new Event("change"));
  return (await painted(() => $("#episodes .id").textContent !== before)) - start;
};
window.play = async () => {
  $("#play").click();
  const start = await painted(() => $("#play").textContent === "Pause");
  return (await painted(() => $("#play").textContent === "Play")) - start;
};
"""


def prepare(root: Path) -> None:
    """Every shard is a link to one, so that 200 GB of episodes take 600 MB."""
    from pipelines.conversion import convert

    for name in ("one", "bucket"):  # of a run that was interrupted
        shutil.rmtree(root / name, ignore_errors=True)
    (root / "bucket").mkdir(parents=True)
    rng, length = np.random.default_rng(0), workload.IMAGE_EPISODE
    pictures = workload.photographs(length)
    with h5py.File(root / "source.hdf5", "w") as file:
        file["pictures"] = pictures
        for number in range(SHARD_EPISODES):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/camera"] = file["pictures"]
            for key, width in ("obs/state", workload.STATE), ("actions", workload.ACTION):
                demo[key] = rng.standard_normal((length, width), np.float32).cumsum(axis=0)
            demo.attrs["ep_meta"] = json.dumps({"lang": f"put block {99 - number} in the bowl"})
    convert(root / "source.hdf5", root / "one", {"shard_bytes": 1 << 30, "fps": FPS})
    for size in SIZES:
        shards = size // SHARD_EPISODES
        scale.multiply(root / "one", root / "bucket" / str(size), shards * scale.SHARD_FRAMES)
    (root / "ready").touch()


def fill_catalogue(folder: Path, edits: Path) -> None:
    """As a finished scan leaves it. The shards are all the same, so only one is examined."""
    examiner, examined = Examiner(str(folder)), list[Any]()
    while len(examined) < SHARD_EPISODES:
        examined += examiner.examine("train", range(len(examined), SHARD_EPISODES))
    with contextlib.closing(Viewer(str(folder), str(edits))) as viewer:
        for first in range(0, len(viewer.dataset), 10 * SHARD_EPISODES):
            viewer.catalogue.add_examined(first, 10 * examined)


@contextlib.contextmanager
def viewing(path: object, edits: Path) -> Iterator[Any]:
    words = [*TRACKWAY_COMMAND, "view", str(path), "--port=0", f"--edits={edits}"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def watch_memory(server: psutil.Process, peaks: dict[bool, int]) -> None:
    """The most private bytes of the server (True), and of its examiner (False)."""
    while server.is_running():
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (server, *server.children()):
                peaks[process == server] = max(peaks[process == server], private_bytes(process))
        time.sleep(0.5)


def measure(browser: Any, path: object, size: int, edits: Path) -> list[str]:
    def seconds(expression: str) -> Any:
        return np.divide(browser.execute_script(f"return {expression}"), 1000)

    browser.get("about:blank")
    start, peaks = time.perf_counter(), {True: 0, False: 0}
    with viewing(path, edits) as server:
        url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line)))
        listening = time.perf_counter() - start
        arguments = psutil.Process(server.pid), peaks
        threading.Thread(target=watch_memory, args=arguments, daemon=True).start()
        browser.get(url)
        listed, first = seconds("arrivals")
        ids = [size - 1, *np.random.default_rng(0).choice(size - 2, OPENED - 1, replace=False) + 1]
        opened = [seconds(f"visit({number})") for number in ids]
        rate = (workload.IMAGE_EPISODE - 1) / seconds("play()")
        choices = ("#sort", "=instruction"), ("#search", "block 7"), ("#search", "demo_42 bowl")
        searched = max(seconds(f"choose('{control}', '{value}')") for control, value in choices)
    return [
        *(f"{time:.2f} s" for time in (listening, listed, first)),
        f"{statistics.median(opened):.2f} s, {max(opened):.2f} s",
        f"{searched:.2f} s",
        f"{rate:.1f}",
        ", ".join(f"{peak / 1e6:.0f} MB" for peak in peaks.values() if peak),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/viewer"), help="keeps the data")
    root = parser.parse_args().folder.resolve()
    if not has_chromium():
        sys.exit("error: Install chromium and chromedriver.")
    print_machine()
    if not (root / "ready").exists():
        isolated(prepare, root)
    rows = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        bucket(root, LATENCY),
        start_chromium() as browser,
    ):
        os.environ["TRACKWAY_CACHE"] = scratch
        edits = Path(scratch) / "edits.json"
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": WATCH})
        browser.set_script_timeout(120)
        for size in SIZES:
            folder = root / "bucket" / str(size)
            rows.append([f"{size:,}", "First start", *measure(browser, folder, size, edits)])
            fill_catalogue(folder, edits)
            rows.append([f"{size:,}", "Scanned", *measure(browser, folder, size, edits)])
        case = f"First start, bucket at {1000 * LATENCY:.0f} ms"
        rows.append([f"{size:,}", case, *measure(browser, f"s3://bucket/{size}", size, edits)])
    header = ["Episodes", "Case", "To listen", "List", "List and first episode"]
    header += ["Episode: median, slowest", "Search or sort", f"Steps/s, of {FPS}"]
    print_table([*header, "Memory: server, examiner"], rows)


if __name__ == "__main__":
    main()
