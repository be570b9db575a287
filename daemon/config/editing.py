"""Changes the text of config.toml, and leaves the owner's comments where they were."""

import re
from collections.abc import Callable
from typing import Any

import tomlkit

# Lines that open or close a string stay put, so that every other line stays on its side of them.
_LINE = r"""(?!.*(?:'{3}|"{3}))[ \t]*+%s.*\n"""
_COMMENTS, _HEADER = f"(?:{_LINE % '#'})++", _LINE % r"\["
_MOVED = "# The comments above belong before their header.\n"


def edited(text: str, change: Callable[[Any], object]) -> str:
    """To tomlkit, a comment above a header ends the table before it, and goes where that goes.

    So each waits below its header while the document is changed.
    """

    def below(found: re.Match[str]) -> str:
        return found[2] + found[1] + _MOVED if found[2] else found[0]

    def above(found: re.Match[str]) -> str:
        comments, moved, rest = found[2].partition(_MOVED)
        return comments + found[1] + rest if moved else found[0]

    document = tomlkit.parse(re.sub(f"(?m)^({_COMMENTS})({_HEADER})?", below, text))
    change(document)
    return re.sub(f"(?m)^({_HEADER})({_COMMENTS})", above, tomlkit.dumps(document))
