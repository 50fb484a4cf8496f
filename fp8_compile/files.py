"""Writing files that other processes may be reading."""

import json
import uuid
from pathlib import Path


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2))


def write_text(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(uuid.uuid4().hex)  # tempfile's would be closed to other users
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
