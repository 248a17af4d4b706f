"""What a grid's name and size say about it, where its format does not: a picture, or numbers."""

import math
import re

import numpy as np

from pipelines.sources.reader import Column

_PICTURE = re.compile(r"image|img|rgb|depth|disparity|cam|pixel|seg|mask|gr[ae]y|infrared|thermal")
_TOUCH = re.compile(r"tactile|taxel|touch|pressure|force|contact|skin")
_MOST_NUMBERS = 128 * 128  # No pad has more cells, and few cameras have fewer pixels.


def is_named_as_picture(name: str) -> bool:
    return bool(_PICTURE.search(name.lower()))


def is_picture_by_name_or_size(name: str, column: Column) -> bool:
    shape = column.shape[1:]
    is_photograph = (
        np.dtype(column.dtype) == np.uint8 and len(shape) == 3 and sorted(shape)[1] >= 32
    )
    return is_named_as_picture(name) or is_photograph or math.prod(shape) > _MOST_NUMBERS


def is_touch(name: str, column: Column) -> bool:
    return bool(_TOUCH.search(name.lower())) and not is_picture_by_name_or_size(name, column)
