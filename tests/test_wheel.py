"""What a wheel takes from a checkout."""

import zipfile

from tests.support import run
from tests.support.installing import copy_project


def test_the_wheel_leaves_out_data_that_lies_among_the_formats_and_presets(tmp_path):
    checkout = copy_project(tmp_path / "checkout")
    for name in ("datasets/mine.hdf5", "datasets/d4rl_hdf5/mine.hdf5", "configs/mine.json"):
        (checkout / name).write_text("private")
    run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "trackway/datasets/d4rl_hdf5/reader.py" in names
    assert [name for name in names if "/mine." in name] == []
