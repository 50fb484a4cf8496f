"""What torch.cuda.get_device_properties says on each target. Inductor's heuristics read it."""

from dataclasses import dataclass

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Chip:
    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_block_optin: int
    gcnArchName: str = ""
    warp_size: int = 32
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * KIB

    @property
    def shared_memory_per_multiprocessor(self) -> int:
        return self.shared_memory_per_block_optin


CHIPS = {
    "l40s": Chip(
        "NVIDIA L40S", 8, 9, 142, 48 * GIB, 96 * MIB, 99 * KIB, max_threads_per_multi_processor=1536
    ),
    "h100": Chip("NVIDIA H100 80GB HBM3", 9, 0, 132, 80 * GIB, 50 * MIB, 227 * KIB),
    "h200": Chip("NVIDIA H200", 9, 0, 132, 140 * GIB, 50 * MIB, 227 * KIB),
    "b200": Chip("NVIDIA B200", 10, 0, 148, 180 * GIB, 126 * MIB, 227 * KIB),
    "rtx5090": Chip(
        "NVIDIA GeForce RTX 5090", 12, 0, 170, 32 * GIB, 96 * MIB, 99 * KIB,
        max_threads_per_multi_processor=1536,
    ),
    "rtxpro6000": Chip(
        "NVIDIA RTX PRO 6000 Blackwell", 12, 0, 188, 96 * GIB, 128 * MIB, 99 * KIB,
        max_threads_per_multi_processor=1536,
    ),
    "mi300x": Chip("AMD Instinct MI300X", 9, 4, 304, 192 * GIB, 4 * MIB, 64 * KIB, "gfx942", 64),
    "mi350x": Chip("AMD Instinct MI350X", 9, 5, 256, 288 * GIB, 4 * MIB, 160 * KIB, "gfx950", 64),
}  # fmt: skip
