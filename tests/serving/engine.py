"""vLLM's own model builder and weight loader, on a CPU. No kernel runs, so those are mocks."""

import contextlib
import functools
import os
import tempfile
from unittest import mock

import torch

from tests.support.nvfp4_files import e2m1_values

_SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CACHE_ROOT": _SCRATCH.name,
    "VLLM_CONFIG_ROOT": _SCRATCH.name,
}
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_TENSORS = f"{_QUANTIZATION}.compressed_tensors"


@functools.cache
def _replace_kernels():
    import vllm.config  # noqa: F401  (the others import in a circle without it)

    def kernel(*args, **kwargs):
        return mock.MagicMock()

    def backend(*args, **kwargs):
        return mock.MagicMock(), mock.MagicMock()

    def as_they_are(w13, w2, w13_scale, w2_scale, **others):
        return w13, w2, w13_scale, w2_scale

    schemes = f"{_TENSORS}.schemes.compressed_tensors"
    experts = f"{_TENSORS}.compressed_tensors_moe.compressed_tensors_moe"
    for name, replacement in {
        f"{_QUANTIZATION}.fp8.init_fp8_linear_kernel": kernel,
        f"{_QUANTIZATION}.fp8.select_fp8_moe_backend": backend,
        f"{schemes}_w8a8_fp8.init_fp8_linear_kernel": kernel,
        f"{schemes}_w8a8_mxfp8.init_mxfp8_linear_kernel": kernel,
        f"{schemes}_w4a4_nvfp4.init_nvfp4_linear_kernel": kernel,
        f"{experts}_w4a4_nvfp4.select_nvfp4_moe_backend": backend,
        f"{experts}_w8a8_fp8.select_fp8_moe_backend": backend,
        f"{experts}_w8a8_fp8.convert_to_fp8_moe_kernel_format": as_they_are,
        f"{experts}_w8a8_fp8.make_fp8_moe_kernel": kernel,
        f"{_TENSORS}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported": kernel,
        "vllm.platforms.cpu.CpuPlatform.check_and_update_config": kernel,
        "vllm.model_executor.models.registry._run_in_subprocess": lambda function: function(),
    }.items():
        mock.patch(name, replacement).start()


@contextlib.contextmanager
def _configured(folder):
    _replace_kernels()
    from vllm import config, distributed
    from vllm.utils.torch_utils import set_default_torch_dtype

    of_model = config.ModelConfig(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=64,
        enforce_eager=True,
        allow_deprecated_quantization=True,
    )
    compilation = config.CompilationConfig(custom_ops=["none"])
    settings = config.VllmConfig(model_config=of_model, compilation_config=compilation)
    with config.set_current_vllm_config(settings), set_default_torch_dtype(torch.bfloat16):
        store = f"file://{tempfile.mkdtemp(dir=_SCRATCH.name)}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        try:
            yield settings
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def load(folder, repacks=False):
    """vLLM's model of the checkpoint in `folder`. What its loader does not fill is NaN.

    If it `repacks`, its linear layers are then transposed for the kernels, as in a running engine.
    """
    with _configured(folder) as settings:
        from vllm.config import LoadConfig
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
        from vllm.model_executor.model_loader.utils import (
            initialize_model,
            process_weights_after_loading,
        )

        model = initialize_model(settings)
        poison(model)
        loader = DefaultModelLoader(LoadConfig(use_tqdm_on_load=False))
        loader.load_weights(model, settings.model_config)
        if repacks:
            process_weights_after_loading(model, settings.model_config, torch.device("cpu"))
    return model


def update(model, folder, weights):
    """What a worker's `reload_weights` does to the `model` that it has loaded from `folder`."""
    with _configured(folder) as settings:
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        reload_weights(settings, model, weights, None, is_checkpoint_format=True)


def poison(model):
    for each in model.parameters():
        if not each.is_meta and (each.is_floating_point() or each.dtype == torch.uint8):
            each.data.copy_(torch.full(each.shape, torch.nan if each.is_floating_point() else 255))


def values(model):
    """Its weights in float32, with their scales applied."""
    parameters = {key: x.data for key, x in model.named_parameters() if not x.is_meta}
    found = {}
    for key, x in parameters.items():
        if (weight := key.removesuffix("_packed")) != key:
            # Of the layers that it joins, vLLM applies one's global scale to all.
            outer = parameters[f"{weight}_global_scale"].view(*x.shape[:-2], 1, -1)
            unscaled = e2m1_values(x, parameters[f"{weight}_scale"]).float()
            found[weight] = unscaled / outer.amax(-1, keepdim=True)
        elif x.dtype == torch.float8_e4m3fn and not key.endswith("_scale"):
            scale = parameters.get(f"{key}_scale", parameters.get(f"{key}_scale_inv"))
            found[key] = x.float() * _spread(scale, x.shape)
        elif x.is_floating_point():
            found[key] = x.float()
    return found


def fp8_weights(model):
    return [key for key, x in model.named_parameters() if x.dtype == torch.float8_e4m3fn]


def _spread(scale, shape):
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    if scale.dim() == 1:  # one for each of the layers that it joined
        return scale.nan_to_num(0).max()
    for dim in (-2, -1):
        size, count = shape[dim], scale.shape[dim]
        block = next(side for side in (1, 32, 128, size) if -(-size // side) == count)
        scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
    return scale
