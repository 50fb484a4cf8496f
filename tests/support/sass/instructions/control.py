"""Branches and barriers.

Each returns the threads that do not go on to the next instruction, as pairs of where they go and
which they are. No other family returns anything.
"""

import numpy as np

from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.instructions.table import instruction
from tests.support.sass.machine import WARP
from tests.support.sass.parsing import Immediate

EXITED, WAITING = "exited", "waiting"


def _where(machine, conditions):
    assert len(conditions) <= 1
    return machine.active & machine.truth(*conditions) if conditions else machine.active


@instruction("NOP|YIELD|ENDCOLLECTIVE|DEPBAR(?:.LE)?")
def nothing(machine, *operands):
    """Every result here is ready at once."""


@instruction("EXIT")
def exit_(machine, *conditions):
    return [(EXITED, _where(machine, conditions))]


@instruction("BRA(?:.U)?")
def branch(machine, *operands):
    *conditions, target = operands
    return [(target.value, _where(machine, conditions))]


@instruction("CALL.REL.NOINC")
def call(machine, target):
    """The caller has put the address to return to in a register."""
    return [(target.value, machine.active)]


@instruction("RET.REL.NODEC")
def return_(machine, register, base):
    targets = machine.bits(register) + base.value
    return [(int(x), machine.active & (targets == x)) for x in np.unique(targets[machine.active])]


@instruction("LEPC")
def read_program_counter(machine, *operands):
    raise Fault("a device-side assertion failed")  # only the call of its handler needs this


@instruction("CALL.ABS.NOINC|BPT.TRAP")
def trap(machine, *operands):
    raise Fault("a device-side assertion failed")


def _wait_for(machine, expected, group_size):
    """The active threads of each group in which an expected thread, still alive, is not here."""
    is_missing = expected & machine.alive & ~machine.active
    return machine.active & is_missing.reshape(-1, group_size).any(1).repeat(group_size)


@instruction("BAR.SYNC(?:.DEFER_BLOCKING)?")
def synchronize_block(machine, barrier):
    if barrier != Immediate(0):
        raise NotModelled("a barrier for part of a block")
    waiting = _wait_for(machine, True, machine.block_threads)
    passing = machine.active & ~waiting
    machine.shared_memory.pass_barrier(passing.reshape(-1, machine.block_threads).any(1))
    return [(WAITING, waiting)]


def _lacks_lanes(machine, *mask):
    """The active threads of each warp in which one of `mask`, or of all, is elsewhere."""
    expected = machine.integer(*mask) >> machine.lane & 1 != 0 if mask else True
    return _wait_for(machine, expected, WARP)


@instruction("WARPSYNC(?:.ALL)?")
def synchronize_warp(machine, *mask):
    return [(WAITING, _lacks_lanes(machine, *mask))]


@instruction("WARPSYNC.COLLECTIVE")
def begin_collective(machine, mask, end):
    return synchronize_warp(machine, mask)


@instruction("BRA<state:DIV|CONV>")
def branch_on_divergence(machine, *operands, state):
    *mask, target = operands
    is_diverged = _lacks_lanes(machine, *mask)
    return [(target.value, is_diverged if state == "DIV" else machine.active & ~is_diverged)]


@instruction("BSSY(?:.RECONVERGENT|.RELIABLE)?")
def expect_convergence(machine, barrier, address):
    others = machine.convergence_barriers.get(barrier, False) & ~machine.any_in_warp(machine.active)
    machine.convergence_barriers[barrier] = others | machine.active


@instruction("BREAK(?:.RELIABLE)?")
def leave_convergence(machine, *operands):
    *conditions, barrier = operands
    members = machine.convergence_barriers[barrier]
    machine.convergence_barriers[barrier] = members & ~_where(machine, conditions)


@instruction("BSYNC(?:.RECONVERGENT|.RELIABLE)?")
def converge(machine, barrier):
    return [(WAITING, _wait_for(machine, machine.convergence_barriers[barrier], WARP))]
