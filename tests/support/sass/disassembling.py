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

_IS_EXECUTABLE = 4  # a flag of an ELF section
_announced, _listings = collections.defaultdict(set), {}


def code_of(cubin):
    """The instructions of the one kernel in an ELF file."""
    [table], (size, count) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<HH", cubin, 58),
    )
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + size * n) for n in range(count)]
    [code] = [cubin[at : at + length] for flags, at, length in sections if flags & _IS_EXECUTABLE]
    return code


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
