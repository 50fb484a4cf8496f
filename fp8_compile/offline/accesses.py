"""What a Triton kernel's source says that it reads and writes, and what a wrong guess repeats."""

import functools
import math
import re
from collections import Counter, defaultdict
from typing import Any

import torch

from fp8_compile._torch.nodes import tree_leaves
from fp8_compile.hardware.roofline import share_repeated
from fp8_compile.kernels.program import Program, parse_programs
from fp8_compile.kernels.steps import Gather, GuessAmax, Step

READS, WRITES = "load", r"store|atomic_\w+"
# As `Program.triton` lists one.
_STEP = re.compile(rf"^ *# (\w+ = (?:{'|'.join(Step.kinds)})\(.*\))$", re.MULTILINE)
# In Inductor's kernels: `x1 = ((xindex // 128) % 32)`, and `tl.load(in_ptr0 + (x0 + 64*tmp4), `.
_DIGIT = re.compile(r"\(*([xyz]|r\d+_)index(?: // (\w+))?\)*(?: % (\w+))?\)*$")
_ACCESS = re.compile(r"tl\.(load|store|atomic_\w+)\((\w+) \+ \((.*?)\), ")
Arguments = dict[str, Any]
Digit = tuple[str, str | None, str | None]  # an axis, a divisor and a modulus


def bytes_of(tensors: Any) -> int:
    return sum(_span(x) for x in tree_leaves(tensors) if isinstance(x, torch.Tensor))


def _span(tensor: torch.Tensor) -> int:
    """A broadcast dimension takes no memory."""
    elements = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements *= size if stride else min(size, 1)
    return elements * tensor.element_size()


def accessed(source: str, verbs: str, arguments: Arguments) -> dict[str, int]:
    """The bytes of each argument that the kernel `READS` or `WRITES`.

    A tensor counts once. Where indices pick from it, what they pick counts, each time they do.
    """
    picked = _picked_by_inductor(source, verbs, arguments)
    if verbs == READS:
        picked.update(_picked_by_us(source, arguments))
    return {
        name: picked.get(name, bytes_of(tensor))
        for name, tensor in arguments.items()
        if _has_access(source, verbs, name.removeprefix("arg_"))  # templates rename `arg_X`
    }


@functools.lru_cache(maxsize=1024)
def _has_access(source: str, verbs: str, name: str) -> bool:
    is_ends = verbs == READS and f"ragged_group({name}," in source
    return is_ends or bool(
        re.search(rf"tl\.({verbs})\({name}\b|\b{name}_tiles\.({verbs})\(", source)
    )


def _steps(source: str) -> Program:
    listed = _STEP.findall(source)
    return parse_programs("; ".join(listed))[0] if listed else Program(())


def _picked_by_us(source: str, arguments: Arguments) -> Counter[str]:
    loads = (load for load in _steps(source).all(Gather) if load.lookup is not None)
    picked: Counter[str] = Counter()
    for load in {(load.input, load.lookup): load for load in loads}.values():
        table, indices = arguments[str(load.input)], arguments[str(load.lookup)]
        rows = math.prod(
            n for n, at in zip(table.shape, load.at, strict=True) if "lookup" in at.axes
        )
        picked[str(load.input)] += indices.numel() * _span(table) // max(rows, 1)
    return picked


def _picked_by_inductor(source: str, verbs: str, arguments: Arguments) -> Counter[str]:
    depends_on: dict[str, set[Digit]] = defaultdict(set)
    addresses: dict[tuple[str, str], set[Digit]] = {}
    sizes = {name: x for name, x in arguments.items() if isinstance(x, int)}

    def digits_in(text: str) -> set[Digit]:
        return set().union(*(depends_on.get(word, ()) for word in re.findall(r"\w+", text)))

    for line in source.splitlines() if "tmp" in source else ():
        for verb, pointer, address in _ACCESS.findall(line):
            if re.fullmatch(verbs, verb) and "tmp" in address and pointer in arguments:
                addresses[pointer, address] = digits_in(address)
        name, _, expression = line.strip().partition(" = ")
        if expression.isdigit():
            sizes[name] = int(expression)
        elif digit := _DIGIT.match(expression):
            depends_on[name] = {(digit[1], digit[2], digit[3])}
        elif name.startswith("tmp"):
            is_reduced = expression.endswith("[:, None]")
            depends_on[name] = {
                x for x in digits_in(expression) if x[0][0] != "r" or not is_reduced
            }
    picked: Counter[str] = Counter()
    for (pointer, _), digits in addresses.items():
        if not digits or any(f"{axis}numel" not in sizes for axis, _, _ in digits):
            continue  # a template or a foreach kernel has no such ranges, so its tensor counts once
        picked[pointer] += _values_of(digits, sizes) * arguments[pointer].element_size()
    return picked


def _values_of(digits: set[Digit], sizes: dict[str, int]) -> int:
    """How many values these digits of the kernel's indices take together. They may overlap."""

    def number(text: str) -> int:
        return int(text) if text.isdigit() else sizes[text]

    spans = []
    for axis, divisor, modulus in digits:
        low = number(divisor or "1")
        spans.append((axis, low, low * number(modulus) if modulus else sizes[f"{axis}numel"]))
    count, reached = 1.0, defaultdict[str, int](lambda: 1)
    for axis, low, high in sorted(spans):
        count *= max(high / max(low, reached[axis]), 1)
        reached[axis] = max(high, reached[axis])
    return round(count)


def recast_bytes(source: str, arguments: Arguments) -> float:
    """What an `fp8_recast` kernel moves on average, for the guesses that are the last call's."""
    total = 0.0
    for job in re.split(r"\bacross_j\d+ = ", source)[1:]:
        program = _steps(job)
        shares = (
            share_repeated(step.source.role, step.layout.rounding, bool(program.groups))
            for step in program.all(GuessAmax)
            if step.is_cached
        )
        size = sum(sum(accessed(job, verbs, arguments).values()) for verbs in (READS, WRITES))
        total += (1 - math.prod(1 - share for share in shares)) * size
    return total
