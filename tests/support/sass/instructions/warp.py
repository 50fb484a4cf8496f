"""What a thread knows of its place, and what the threads of a warp exchange."""

import numpy as np

from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.instructions.integer import typed
from tests.support.sass.instructions.table import instruction
from tests.support.sass.machine import WARP

_SPECIAL_REGISTERS = {
    "SR_TID.X": lambda machine: machine.thread_in_block,
    "SR_TID.Y": lambda machine: np.zeros(machine.size, int),
    "SR_TID.Z": lambda machine: np.zeros(machine.size, int),
    "SR_CTAID.X": lambda machine: machine.block_ids[machine.block, 0],
    "SR_CTAID.Y": lambda machine: machine.block_ids[machine.block, 1],
    "SR_CTAID.Z": lambda machine: machine.block_ids[machine.block, 2],
    "SR_LANEID": lambda machine: machine.lane,
    "SR_LTMASK": lambda machine: (1 << machine.lane) - 1,
    "SR_CgaCtaId": lambda machine: np.zeros(machine.size, int),  # a cluster is one block
}


@instruction("S2U?R")
def read_special_register(machine, result, name):
    if name not in _SPECIAL_REGISTERS:
        raise NotModelled(f"the special register {name}")
    machine.write(result, _SPECIAL_REGISTERS[name](machine))


@instruction("R2UR")
def make_uniform(machine, result, a):
    values, active = machine.bits(a), machine.active.reshape(-1, WARP)
    first = values.reshape(-1, WARP)[np.arange(len(active)), active.argmax(1)].repeat(WARP)
    if machine.of_active(first != values).any():
        raise Fault("the threads of a warp disagree about a uniform value")
    machine.write(result, first)


@instruction("SHFL<mode:IDX|UP|DOWN|BFLY>")
def shuffle(machine, is_in_range, result, a, lanes, bounds, *, mode):
    """As PTX defines shfl.sync."""
    lane, lanes, bounds = machine.lane, machine.bits(lanes) & 31, machine.bits(bounds)
    segment = bounds >> 8 & 31
    first = lane & segment
    limit = first | (bounds & 31 & ~segment)
    sources = {"IDX": first | lanes & ~segment, "UP": lane - lanes, "DOWN": lane + lanes}
    source = lane ^ lanes if mode == "BFLY" else sources[mode]
    is_valid = source >= limit if mode == "UP" else source <= limit
    source = machine.thread - lane + np.where(is_valid, source, lane)
    if not machine.of_active(machine.active[source]).all():
        raise Fault("a shuffle reads a thread that takes no part")
    machine.write(result, machine.bits(a)[source])
    machine.write_truth(is_in_range, is_valid)


@instruction("C?REDUX<name:MAX|MIN|SUM|OR|XOR>[type:S32]")
def reduce(machine, result, a, *, name, type):
    values = typed(machine, a, type or "U32").reshape(-1, WARP)
    limits = np.iinfo(values.dtype)
    ufunc, neutral = {
        "MAX": (np.maximum, limits.min),
        "MIN": (np.minimum, limits.max),
        "SUM": (np.add, 0),
        "OR": (np.bitwise_or, 0),
        "XOR": (np.bitwise_xor, 0),
    }[name]
    reduced = ufunc.reduce(values, 1, where=machine.active.reshape(-1, WARP), initial=neutral)
    machine.write(result, reduced.repeat(WARP))


@instruction("VOTEU?<mode:ANY|ALL>")
def vote(machine, *operands, mode):
    *ballots, result, condition = operands
    ayes = machine.truth(condition) & machine.active
    for ballot in ballots:
        machine.write(ballot, (ayes << machine.lane).reshape(-1, WARP).sum(1).repeat(WARP))
    noes = machine.active & ~ayes
    outcome = machine.any_in_warp(ayes) if mode == "ANY" else ~machine.any_in_warp(noes)
    machine.write_truth(result, outcome)
