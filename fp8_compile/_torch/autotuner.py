"""One of our kernels as loaded output code holds it, in Inductor's autotuner."""

from collections.abc import Iterator
from typing import Any


class Autotuned:
    def __init__(self, autotuner: Any) -> None:
        self._autotuner = autotuner
        self.run = autotuner.run
        self.name: str = autotuner.inductor_meta["kernel_name"]
        signature = autotuner.triton_meta["signature"]
        self.parameters = [name for name, kind in signature.items() if kind != "constexpr"]

    @property
    def is_tuned(self) -> bool:
        """Whether it has one launch config left. After any launch it has."""
        return len(self._autotuner.launchers) == 1

    @property
    def config(self) -> str:
        return _spelled(self._autotuner.launchers[0].config)

    @property
    def binary(self) -> str:
        """Triton's hash of its source, its options, the assembler and Triton itself."""
        return str(self._autotuner.launchers[0].cache_hash)

    def other_configs(self) -> Iterator["Autotuned"]:
        """The same kernel in each launch config that was not kept."""
        from torch._inductor.runtime.triton_heuristics import config_from_dict, user_autotune

        own = self._autotuner
        # Its function does not survive the way from a compile worker, or from the cache.
        function = own.fn if own.fn.fn else own._reload_kernel().fn
        for config in (each["config"] for each in own.inductor_meta.get("precomputed_grids", ())):
            if _spelled(config_from_dict(config)) != self.config:
                decorate = user_autotune(
                    [config],
                    triton_meta=own.triton_meta | {"device": own.device_props},
                    inductor_meta=own.inductor_meta.copy(),
                    custom_kernel=True,
                )
                yield Autotuned(decorate(function))


def _spelled(config: Any) -> str:
    blocks = (f"{name}={size}" for name, size in sorted(config.kwargs.items()))
    return ", ".join([*blocks, f"{config.num_warps} warps"])
