"""`enable_fp8_all_gather`: which weights FSDP2 gathers as FP8, and what each step does first."""

import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fp8_compile._torch import dynamo, fsdp
from fp8_compile._torch.wrapper import LazyMatrix
from fp8_compile.config import Config, parse_options
from fp8_compile.distributed.source import Source, agree
from fp8_compile.errors import ConfigError, Fp8Warning
from fp8_compile.ir.plan import GATHER_IS_OFF
from fp8_compile.runtime import names, session
from fp8_compile.runtime.layers import layer_of
from fp8_compile.runtime.planning import operator_plan, predict_choice

_BATCH = 8  # weights that share their launches, and whose operands are all held at once
_ONE_EXPERT = re.compile(r"experts?[._](\w*_)?\d+\.")
_enabled: weakref.WeakKeyDictionary[nn.Module, Config] = weakref.WeakKeyDictionary()
_enabled_unasked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def enable_fp8_all_gather(
    model: nn.Module, options: Mapping[str, Any] | Config | None = None
) -> None:
    """Have FSDP2 gather the weights of `model` as FP8. Call it after `fully_shard`.

    Pass the `options` that the model is compiled with. It also does what `register` does.
    `fp8-compile run` needs no such call, and adds the `options` of one to the command line's.
    """
    model = names.require_module(model, "enable_fp8_all_gather")
    config, _ = parse_options(options)
    if (defaults := session.current.program_options) is not None:
        config, _ = parse_options(defaults | dict(options or {}))
    if next(fsdp.managed_parameters(model), None) is None:
        raise ConfigError(
            "enable_fp8_all_gather() found no parameter under FSDP2 in this model. "
            "Call it after fully_shard(), on the whole model."
        )
    if model in _enabled:
        if _enabled[model] != config:
            raise ConfigError(
                "FP8 all-gather is already enabled on this model with other options. "
                "Call enable_fp8_all_gather() once."
            )
        return
    _enabled[model] = config
    names.add_root(model)
    session.current.invalidate()
    if not any(module in _enabled_unasked for module in model.modules()):
        _Steps(model, lambda module: config)


@torch.no_grad()
def enable_unasked(root: nn.Module, configs: Mapping[nn.Module, Config]) -> None:
    """Enable FP8 gathers from within `root`'s first forward pass, unless the program has.

    `configs` has the modules that are compiled. The weights of all others are left as they are.
    """
    inside = set(root.modules())
    is_enabled = any(each in inside or root in each.modules() for each in _enabled)
    if not is_enabled and any(configs[each].all_gather for each in inside & configs.keys()):
        _enabled_unasked.add(root)
        steps = _Steps(root, weakref.WeakKeyDictionary(configs).get)
        # It is too late for `begin`, so in this pass each gather agrees on its own amaxes.
        steps.sources = steps.choose(root, is_asked=False)


class _Steps:
    """Treats each forward pass as a new step, as nothing tells whether a weight has changed."""

    def __init__(self, model: nn.Module, config_of: Callable[[nn.Module], Config | None]) -> None:
        model.register_forward_pre_hook(torch.compiler.disable(self.begin), prepend=True)
        model.register_forward_hook(torch.compiler.disable(self.end), always_call=True)
        self.config_of = config_of
        self.sources: list[Source] | None = None
        self.escaped: set[Source] = set()

    @torch.no_grad()
    def begin(self, model: nn.Module, inputs: Any) -> None:
        if dynamo.in_backward():
            return
        if self.sources is None:  # by now the weights have been materialised and loaded
            self.sources = self.choose(model, is_asked=True)
        wanted = {}
        for source in self.sources:
            # Loading a checkpoint can replace the shard, and the hooks with it.
            source.managed.attach(source.before_gather, source.after_gather)
            if not source.is_exact and (reason := source.why_not_fp8()):
                source.is_exact, source.layer.plain_gather = True, reason
                session.current.invalidate()
            source.agreed, source.to_send, source.is_in_step = {}, None, True
            source.drop_unpacked()
            if not source.is_exact:
                trains = source.managed.reshards and bool(source.guessed[True])
                wanted[source] = source.needs(False) + source.needs(True) * trains
        with fsdp.ahead_of_the_gathers(model):
            agree(wanted)

    def end(self, model: nn.Module, inputs: Any, output: Any) -> None:
        escaped = []
        for source in self.sources or ():
            source.is_in_step = False
            source.drop_unpacked()
            is_linear = source.name.endswith("weight")
            if is_linear and source.was_read_exactly and not source.layer.is_compiled:
                escaped += [source] if source not in self.escaped else []
        self.escaped.update(escaped)
        if escaped:
            warnings.warn(
                f"{len(escaped)} weights, such as {escaped[0].name!r}, were used outside code "
                'compiled with backend="fp8". They are gathered and multiplied in high precision. '
                'Call block.compile(backend="fp8") on each module that has such a layer.',
                Fp8Warning,
                stacklevel=1,
            )

    def choose(self, model: nn.Module, is_asked: bool) -> list[Source]:
        fsdp.initialize(model)
        parameters = list(fsdp.managed_parameters(model))
        for managed in parameters:
            managed.reshard()
        directory, sources = names.Directory(model), []
        if not is_asked:  # patterns are of paths in the whole model, which may be more than this
            found = names.directories([each.sharded for each in parameters])
            directory = max([*found, directory], key=lambda each: len(each.names))
        for managed in parameters:
            weight, config = managed.sharded, self.config_of(managed.slot[0])
            if config is None or not (is_asked or managed.is_plain):
                continue
            is_stored = isinstance(fsdp.local(weight), LazyMatrix)  # and so travels as FP8 anyway
            if weight not in directory or is_stored or not managed.is_gathered:
                continue
            name = directory[weight][0].parameter
            paths = name, name.removesuffix(".weight")  # as in `experts.w2.weight`
            is_stack = any(names.is_expert_stack(path, managed.slot[0], weight) for path in paths)
            if weight.dim() != 2 and not is_stack:
                layer_of(
                    weight, managed.slot
                ).plain_gather = "it is not one matrix, or one for each expert"
                continue
            choice = predict_choice(directory, weight, config)
            reason = choice.reason or self._objection(managed, config)
            # A cast that was not foreseen is a collective, which a rank without tokens would miss.
            if not (reason or is_asked) and _ONE_EXPERT.search(name):
                reason = "an expert of its own, which some ranks may not run"
            if not reason:
                source = Source(name, managed, choice.recipe, operator_plan(weight.device, config))
                reason = source.why_not_fp8()
            layer_of(weight, managed.slot).plain_gather = reason
            if not reason:
                managed.attach(source.before_gather, source.after_gather)
                managed.forget_unsharded()
                sources.append(source)
        session.current.invalidate()
        batches: dict[object, list[Source]] = defaultdict(list)
        for source in sources:
            if len(source.shape) == 2:  # a stack has work enough for launches of its own
                gather = source.managed.gathered_with
                batches[gather] = batches[gather] if len(batches[gather]) < _BATCH else []
                source.batch = batches[gather]
                source.batch.append(source)
        return sources

    def _objection(self, managed: fsdp.Managed, config: Config) -> str | None:
        if not config.all_gather:
            return GATHER_IS_OFF
        if config.debug_sqnr:
            return "debug_sqnr needs the gathered value"
        if managed.is_offloaded:
            return "it is offloaded to the CPU"
        if managed.has_unreduced_gradient:
            return "FP8 all-gather was enabled while gradients were being accumulated"
        return managed.why_no_extension
