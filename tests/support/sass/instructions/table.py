"""Which function executes which instruction."""

import functools
import re

_ENTRIES = []


def instruction(pattern):
    """Registers a function for every mnemonic, with all its modifiers, that matches `pattern`.

    In a pattern a dot is a dot. `<name:A|B>` is a modifier that must be there and `[name:A|B]` one
    that may; the function gets it, or None, as the keyword `name`. Before those it takes the
    machine and the operands.
    """
    pattern = pattern.replace(".", r"\.")
    pattern = re.sub(r"<(\w+):(.*?)>", r"\\.(?P<\1>\2)", pattern)
    pattern = re.sub(r"\[(\w+):(.*?)\]", r"(?:\\.(?P<\1>\2))?", pattern)

    def register(function):
        _ENTRIES.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def look_up(mnemonic):
    """The function for `mnemonic`, or None."""
    found = [
        functools.partial(function, **match.groupdict())
        for pattern, function in _ENTRIES
        if (match := pattern.fullmatch(mnemonic))
    ]
    assert len(found) <= 1, f"several patterns match {mnemonic}"
    return found[0] if found else None
