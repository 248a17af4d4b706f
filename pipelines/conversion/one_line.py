"""Another program's error, cut down to stand inside one of ours."""

import textwrap


def one_line(cause: str | BaseException) -> str:
    """At most 500 characters, without line breaks, a traceback or a final full stop."""
    text = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    before, traceback, frames = text.rpartition("Traceback (most recent call last)")
    if traceback:  # The exception is the first line that is not indented.
        text = next((line for line in frames.splitlines()[1:] if line[:1].strip()), before)
    words = textwrap.wrap(" ".join(text.split()), 500) or [""]
    return words[0].rstrip(".: ") + " …" * (len(words) > 1)
