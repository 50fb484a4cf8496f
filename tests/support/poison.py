"""Output code whose buffers start full of NaN, so that what no kernel writes shows in a result.

Fresh memory is mostly zeros on a CPU, and on a GPU holds whatever was freed last.
"""

import re

import torch

_ALLOCATION = re.compile(r"^ +(buf\d+) = empty_strided_\w+\(.*\)$", re.MULTILINE)
_REUSE = re.compile(r"^ +(buf\d+) = .*?(?= +# reuse$)", re.MULTILINE)


def poison(tensor):
    """Fill it, and any gaps between its elements, with NaN or else with a huge number."""
    if not tensor.numel():
        return
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    dtype = tensor.dtype
    byte = 0x80 if "fnuz" in str(dtype) else 0xFF  # which is NaN in FP8 and E8M0 bytes too
    if not dtype.is_floating_point and dtype != torch.uint8:
        byte = 1 if dtype == torch.bool else 0x7F
    tensor.data.as_strided([span], [1]).view(torch.uint8).fill_(byte)


def poisoned(code):
    """`code`, which poisons each buffer that it allocates or takes over from a dead one."""

    def filled(line):
        return f"{line[0]}; poison({line[1]})"

    def filled_unless_read(line):
        return line[0] if _is_updated_in_place(line[1], code, line.end()) else filled(line)

    changed = _ALLOCATION.sub(filled, _REUSE.sub(filled_unless_read, code))
    return f"from {__name__} import poison\n{changed}"


def _is_updated_in_place(buffer, code, position):
    """Whether the next use of `buffer` is by a kernel that reads what it held before."""
    use = re.compile(rf"^ +[^#\s].*\b{buffer}\b.*$", re.MULTILINE).search(code, position)
    if use and (renaming := _REUSE.match(code, use.start())):
        return _is_updated_in_place(renaming[1], code, use.end())
    launch = use and re.search(rf"(\w+)\.run\(((?:\w+, )*?){buffer}\b", use[0])
    signature = launch and re.search(
        rf"^{launch[1]} = async_compile.*?^def \w+\((.*?)\):", code, re.MULTILINE | re.DOTALL
    )
    return bool(signature) and "in_out_ptr" in signature[1].split(",")[launch[2].count(",")]
