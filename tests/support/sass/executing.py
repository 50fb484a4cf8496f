"""Runs a program on a machine. Threads that are at the same address execute it together."""

import numpy as np

from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.instructions import look_up
from tests.support.sass.instructions.control import EXITED, WAITING
from tests.support.sass.parsing import INSTRUCTION_BYTES, parse

_MOST_STEPS = 5_000_000


class Program:
    """A listing, decoded once. Any unknown instruction is an error, even one that is never run."""

    def __init__(self, listing):
        self.instructions = parse(listing)
        self.functions = {at: look_up(x.mnemonic) for at, x in self.instructions.items()}
        unknown = {
            x.mnemonic: x.text for at, x in self.instructions.items() if not self.functions[at]
        }
        if unknown:
            raise NotModelled(f"unknown instructions: {'; '.join(unknown.values())}")
        calls = [x for x in self.instructions.values() if x.mnemonic.startswith("CALL.REL")]
        self._first_subroutine = min((x.operands[0].value for x in calls), default=np.inf)

    def _urgency(self, address):
        """Those behind go first, so that threads meet again. Subroutines lie after the rest."""
        return address < self._first_subroutine, address

    def run(self, machine):
        groups = {min(self.instructions): machine.alive}  # threads, by where they are
        waiting = set()  # the addresses at which they cannot go on yet
        with np.errstate(all="ignore"):
            for _ in range(_MOST_STEPS):
                if not groups:
                    return
                if not (ready := groups.keys() - waiting):
                    raise Fault(f"a deadlock, at {', '.join(map(hex, waiting))}")
                address = min(ready, key=self._urgency)
                moves = self._step(machine, address, groups.pop(address))
                if any(target != WAITING for target, _ in moves):
                    waiting.clear()
                for target, threads in moves:
                    if target == EXITED:
                        machine.alive = machine.alive & ~threads
                        continue
                    if target == WAITING:
                        waiting.add(target := address)
                    groups[target] = groups[target] | threads if target in groups else threads
        raise Fault(f"the kernel has not ended after {_MOST_STEPS} instructions")

    def _step(self, machine, address, threads):
        """Executes one instruction, and returns where which of `threads` go."""
        instruction, following = self.instructions[address], address + INSTRUCTION_BYTES
        active = threads & machine.truth(instruction.guard) if instruction.guard else threads
        if active is not threads and not active.any():
            return [(following, threads)]
        if active is not machine.active:
            machine.activate(active)
        try:
            moves = self.functions[address](machine, *instruction.operands) or []
        except Exception as error:
            kind = type(error) if isinstance(error, Fault) else NotModelled
            raise kind(f"{error}, at {address:#x}: `{instruction.text}`") from error
        for _, leaving in moves:
            threads = threads & ~leaving
        if not moves:
            return [(following, threads)]
        return [move for move in [*moves, (following, threads)] if move[1].any()]
