"""From machine code to its listing, by Triton's nvdisasm.

That takes 0.4 s to start, which is more than all else that a kernel costs. So it is given all the
code that has been announced by then, end to end.
"""

import collections
import itertools
import re
import struct
import subprocess
import tempfile

import triton

from tests.support.sass.parsing import INSTRUCTION_BYTES

_announced, _listings = collections.defaultdict(set), {}


def section(cubin, prefix):
    """The contents of the section of an ELF file whose name starts with `prefix`, if it has one."""
    table, size, count, of_names = struct.unpack_from("<40xQ10xHHH", cubin)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + size * n) for n in range(count)]
    names = headers[of_names][1]
    found = [
        cubin[at : at + n] for name, at, n in headers if cubin.startswith(prefix, names + name)
    ]
    assert len(found) <= 1, "it has several functions"
    return b"".join(found)


def announce(code, architecture):
    if (code, architecture) not in _listings:
        _announced[architecture].add(code)


def listing(code, architecture):
    """A line for each instruction. The first one's address need not be zero."""
    announce(code, architecture)
    if batch := list(_announced.pop(architecture, ())):
        lines = iter(_nvdisasm(b"".join(batch), architecture))
        for each in batch:
            own = itertools.islice(lines, len(each) // INSTRUCTION_BYTES)
            _listings[each, architecture] = "\n".join(own)
    return _listings[code, architecture]


def _nvdisasm(code, architecture):
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        name = f"SM{architecture}{'a' if architecture >= 90 else ''}"
        command = [triton.knobs.nvidia.nvdisasm.path, "--binary", name, file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/.*", text)
    assert len(lines) * INSTRUCTION_BYTES == len(code)
    return lines
