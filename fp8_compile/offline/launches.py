"""Counting launches and bytes, by replaying output code on tensors that have no data.

Each tensor that a kernel takes counts once if read and once if written: perfect reuse inside a
kernel, and none between kernels. A gather or a scatter counts the elements that its indices pick.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fp8_compile._torch import output_code
from fp8_compile.hardware.roofline import Roofline, Work
from fp8_compile.hardware.work import is_flex_attention, library_work, triton_work
from fp8_compile.offline.accesses import READS, WRITES, accessed, bytes_of, recast_bytes

_NOT_KERNELS = ("empty", "_reinterpret_tensor", "_alloc_from_pool", "set_", "resize_storage_bytes_")
_COMPUTE = re.compile(r"mm(_v2)?$|attention|convolution")
_OPERANDS = ("A", "B", "a_descales", "b_descales")
# Only the time of the rest is set by its bytes alone. Convolutions count as GEMMs.
FP8_GEMMS, OTHER_GEMMS, ATTENTION, REST = range(4)


@dataclass(frozen=True)
class Launch:
    part: int
    read_bytes: int
    written_bytes: int
    work: Work | None = None
    epilogue_bytes: int = 0  # what a GEMM moves beyond its operands and one output
    recast_bytes: float = 0  # for wrong guesses, on average; priced, but not counted as traffic

    @property
    def traffic_bytes(self) -> int:
        return self.read_bytes + self.written_bytes if self.part == REST else self.epilogue_bytes

    def seconds(self, roofline: Roofline) -> float:
        size = self.read_bytes + self.written_bytes
        if self.work is None:
            return roofline.moving(size + self.recast_bytes)
        epilogue = roofline.moving(self.epilogue_bytes, launches=0)  # the tensor cores wait for it
        return roofline.computing(self.work, size - self.epilogue_bytes) + epilogue


class Parts(NamedTuple):
    """The modelled seconds of a step, by kind of launch."""

    fp8_gemms: float = 0.0
    other_gemms: float = 0.0
    attention: float = 0.0
    rest: float = 0.0

    @staticmethod
    def of(launches: Sequence[Launch], roofline: Roofline) -> "Parts":
        seconds = [0.0] * len(Parts._fields)
        for launch in launches:
            seconds[launch.part] += launch.seconds(roofline)
        return Parts(*seconds)


def _computing_part(is_attention: bool, work: Work | None) -> int:
    if is_attention:
        return ATTENTION
    return FP8_GEMMS if work and work.itemsize == 1 else OTHER_GEMMS


def replay(code: str, inputs: list[Any]) -> list[Launch]:
    launches: list[Launch] = []

    def triton_kernel(name: str, source: str) -> Callable[..., None]:
        signature = re.search(r"@triton\.jit\s+def \w+\((.*?)\):", source, re.DOTALL)
        assert signature
        parameters = [parameter.split(":")[0].strip() for parameter in signature[1].split(",")]

        def launch(*arguments: Any, **options: Any) -> None:
            given = dict(zip(parameters, arguments, strict=False))
            if name.startswith("fp8_recast"):  # on a right guess it returns at once
                launches.append(Launch(REST, 0, 0, recast_bytes=recast_bytes(source, given)))
                return
            read, written = (accessed(source, verbs, given) for verbs in (READS, WRITES))
            read |= {p: bytes_of(given[p]) for p in given.keys() - read.keys() - written.keys()}
            ins, outs = sum(read.values()), sum(written.values())
            work = triton_work(name, source, given) if "tl.dot(" in source else None
            part = _computing_part(is_flex_attention(given), work) if "tl.dot(" in source else REST
            beyond = 0
            if name.startswith("fp8_gemm"):
                output = max(written.values())
                beyond = ins + outs - output - bytes_of([given.get(p) for p in _OPERANDS])
            launches.append(Launch(part, ins, outs, work, beyond))

        return launch

    class LibraryCalls(output_code.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = dict(kwargs or {})
            # A checkpointed random operator comes inside one that saves or restores the generator.
            if op.__name__ == "run_and_save_rng_state":
                state = torch.empty_like(torch.get_rng_state())
                return state, self.__torch_dispatch__(args[0], types, args[1:], kwargs)
            if op.__name__ == "run_with_rng_state":
                return self.__torch_dispatch__(args[1], types, args[2:], kwargs)
            if op.__name__ == "graphsafe_run_with_rng_state":
                del kwargs["rng_state"]
                return self.__torch_dispatch__(args[0], types, args[1:], kwargs)
            # Not every out= form has a meta kernel.
            result = kwargs.pop("out") if "out" in kwargs else op(*args, **kwargs)
            name = op.overloadpacket.__name__
            if not op.is_view and not name.startswith(_NOT_KERNELS):
                is_compute = bool(_COMPUTE.search(name))
                work = library_work(op, args, kwargs, result) if is_compute else None
                part = _computing_part("attention" in name, work) if is_compute else REST
                if work and work.granularity == "1x16":  # torch multiplies the outer scales first
                    launches.append(Launch(REST, 0, 0))
                launches.append(Launch(part, bytes_of([args, kwargs]), bytes_of(result), work))
            return result

    call = output_code.load(code, "meta", triton_kernel)
    with LibraryCalls():
        call(list(inputs))
    return launches
