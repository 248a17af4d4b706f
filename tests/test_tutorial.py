"""docs/tutorial.md, followed as a reader would: real commands, at full size, with the output shown."""

import contextlib
import re
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support import BIN, ROOT, run
from tests.support.pages import blocks, words_of

SERVERS = {"view": ("8100", "/"), "serve": ("8000", "/healthz")}
SAVED_AS = re.compile(r"Save (?:this|it) as `([\w.]+)`")


def pattern_of(line, folder):
    """`...` stands for anything, and the reader's folder is written /home/you/gantry."""
    parts = line.strip().replace("/home/you/gantry", str(folder)).split("...")
    return ".*".join(re.escape(part) for part in parts)


def assert_shown(shown, printed, folder):
    for line in filter(str.strip, shown.splitlines()):
        assert re.search(pattern_of(line, folder), printed), f"{line}\nis not in\n{printed}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def serving(words, port, folder):
    """Yields what the command has printed by the time it answers."""
    log, address = folder / f"{words[1]}.log", f"http://127.0.0.1:{port}{SERVERS[words[1]][1]}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as output:
        command = [BIN / words[0], *words[1:], "--port", port]
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(OSError), opener.open(address):
                break
            time.sleep(0.2)
        yield log.read_text()
    finally:
        server.terminate()  # A job in the background ignores Ctrl-C, and so do its children.
        server.wait(60)


@pytest.mark.long
def test_the_tutorial_prints_what_it_shows_and_its_policy_reaches_every_target(tmp_path):
    ports = {default: free_port() for default, _ in SERVERS.values()}
    names = iter(SAVED_AS.findall((ROOT / "docs/tutorial.md").read_text()))
    printed = ""
    with contextlib.ExitStack() as servers:
        for language, text in blocks("docs/tutorial.md"):
            text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: ports[port[0]], text)
            words = words_of(text) if language == "shell" else []
            if language == "text":
                assert_shown(text, printed, tmp_path)
            elif not words:
                (tmp_path / next(names)).write_text(text)
            elif words[0] == "trackway" and words[1] in SERVERS:
                port = ports[SERVERS[words[1]][0]]
                printed = servers.enter_context(serving(words, port, tmp_path))
            elif words[0] in ("trackway", "python"):
                result = run(*words, cwd=tmp_path)
                printed = result.stdout + result.stderr
            elif words[0] == "cat":
                printed = (tmp_path / words[1]).read_text()
    assert "Reached 3 of 3 targets" in printed
