"""Naming and writing files that other processes may be reading."""

import functools
import hashlib
import json
import uuid
from pathlib import Path


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Of this package, so that no other version's cached work is taken for ours."""
    package = Path(__file__).parent
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])
    return digest(*(path.read_text(encoding="utf-8") for path in sources))


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2))


def write_text(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(uuid.uuid4().hex)  # tempfile's would be closed to other users
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
