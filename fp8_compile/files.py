"""Writing files that other processes may be reading."""

import json
import os
import tempfile
from pathlib import Path


def write_json(path: Path, data: object) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(data, file, indent=2)
    os.replace(file.name, path)
