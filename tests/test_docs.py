"""Each page's examples, run in order in an empty folder, and its links.

test_doc_commands.py checks the flags of the commands that are not run.
"""

import re
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest

import trackway
from pipelines import cli
from tests.support import ROOT
from tests.support.pages import PAGES, blocks, words_of
from tests.support.stand_ins import STAND_INS
from tests.support.training import CONFIG_CLASSES
from train.common.cli import parse_command

# These need a cluster, a bucket or the real mouse. Their flags are checked, and other tests run them.
NOT_RUN = re.compile(r"SOURCE|gs://|s3://|--coordinator|mouse_arm")
# Tests of their own run these pages, but for the last, which has full-length runs.
ELSEWHERE = [
    f"docs/{name}.md"
    for name in (
        "tutorial",
        "installing",
        "own-loop",
        "extending",
        "tracking-parts",
        "serving",
        "viewing",
        "benchmarks",
    )
]
# `make test` runs these, and `make test-long` the rest.
QUICK = ["README.md", "docs/converting.md", "docs/loading.md", "docs/mixing.md"]


def examples(page):
    """Its Python and its commands, less those that cannot run here."""
    return [
        (language, text)
        for language, text in blocks(page)
        if language == "python"
        or (
            language == "shell"
            and text.startswith(("trackway ", "ls ", "cat "))
            and not NOT_RUN.search(text)
        )
    ]


def parse_trainer(words):
    return parse_command(words[2], CONFIG_CLASSES[words[2]], words[3:])


def shortened(words):
    """The same command, with as little work as it can do."""
    config = parse_trainer(words)[0]
    settings = ["steps=2", "eval.episodes=1", "eval.videos=0", "data.batch_size=4"]
    settings += [f"record.{name}.episodes=4" for name in config.record]
    if getattr(config.eval, "env", None):
        settings += ["eval.env_options.max_episode_steps=5"]
    if hasattr(config, "pretrain"):
        settings += ["pretrain.steps=2", "env.env_options.max_episode_steps=5", "num_envs=1"]
    if getattr(config, "action_fraction", 1) < 1:  # Of so few episodes it might keep none.
        settings += ["action_fraction=0.7"]
    if hasattr(config, "rollout"):
        settings += ["rollout.episodes=1", "rollout.only_successful=false"]
    if hasattr(config, "unroll_length"):
        settings += ["num_envs=2", "batch_size=2", "num_minibatches=1", "scan_steps=1"]
    return [*words, *(f"--config.{setting}" for setting in settings)]


def run_command(words):
    if words[0] != "trackway":
        subprocess.run(words, check=True)
        return
    if words[1] == "train":
        words = shortened(words)
    if words[1] == "convert" and words[2].endswith(".bag") and len(words) == 4:
        with pytest.raises(trackway.TrackwayError, match="Name the topics"):  # It lists them.
            cli.run(words[1:])
        return
    cli.run([*words[1:], *(["--episodes", "1"] if words[1] in ("evaluate", "record") else [])])


def provide(text, output=None):
    """Make the files that an example reads, unless an earlier example has."""
    text += "".join((ROOT / name).read_text() for name in re.findall(r"configs/mixtures/\S+", text))
    for name, write in STAND_INS.items():
        is_named = re.search(rf"(?<![\w/]){re.escape(name)}(?![\w-])", text)
        if is_named and name != output and not Path(name).exists():
            write(Path(name))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * (page not in QUICK))
        for page in PAGES
        if page not in ELSEWHERE and examples(page)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {
        "trackway": trackway,
        "data": types.SimpleNamespace(),
        "__name__": "doc_dataset_builder",
    }
    sizes = {"state": 3, "position": 2, "goal": 2, "reference": 81, "proprioception": 29}
    sizes["joint_positions"] = 2
    names |= {name: np.zeros(size) for name, size in sizes.items()}
    for language, text in examples(page):
        if language == "python":
            provide(text)
            exec(text, names)
            if "config" in names:
                trackway.load(names.pop("config")).batch(0)
        else:
            words = words_of(text)
            provide(text, words[3] if words[1] == "convert" else None)
            run_command(words)
    results = [*tmp_path.rglob("policy.json"), *tmp_path.rglob("dataset_info.json")]
    assert results and np.isfinite(names.get("action", 0)).all()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere_and_the_readme_lists_it(page):
    text = (ROOT / page).read_text()
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
    assert page == "README.md" or f"({page})" in (ROOT / "README.md").read_text()
