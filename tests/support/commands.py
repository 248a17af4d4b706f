"""The `trackway` command in this process, and the data that its pages carry."""

import base64
import contextlib
import io
import json
import re

import cv2
import numpy as np

from pipelines import cli


def trackway_prints(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.run(list(map(str, arguments)))
    return printed.getvalue()


def inspect(dataset, *flags):
    return json.loads(trackway_prints("inspect", dataset, "--json", *flags))


def page_content(path):
    return json.loads(re.search(r'id="content">(.*?)</script>', path.read_text())[1])


def pixels(data_url):
    encoded = np.frombuffer(base64.b64decode(data_url.split(",")[1]), np.uint8)
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
