"""The native back end, as the executor sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from staticgraph.executor.backend import Lower, Runner, Settings, SizedRunner
from staticgraph.executor.native.kernels.table import RULES
from staticgraph.executor.native.runtime.arena import Arenas
from staticgraph.executor.native.runtime.runner import NativeRunner
from staticgraph.executor.native.runtime.template import Template
from staticgraph.executor.native.target import current_target
from staticgraph.ir.extents import NO_SIZES, Sizes
from staticgraph.ir.value import Spec
from staticgraph.ops.registry import OpDef
from staticgraph.passes.lower.step import Step
from staticgraph.passes.pipeline import PASS_NAMES


class NativeBackend:
    passes: Sequence[str] = PASS_NAMES

    def __init__(self, settings: Settings) -> None:
        matmul = replace(settings.tuning.matmul, may_narrow=settings.matmul_precision == "bfloat16")
        self.settings, self.arenas = settings._replace(tuning=replace(settings.tuning, matmul=matmul)), Arenas()

    def claims(self, definition: OpDef, operands: Sequence[Spec | None], attrs: Mapping[str, Any]) -> bool:
        rule = RULES.get(definition.name)
        if rule is None or (rule.accepts is not None and not rule.accepts(operands, attrs)):
            return False
        return rule.pays is None or rule.pays(operands, attrs, self.settings.tuning)

    def compile(self, step: Step, seconds: dict[str, float]) -> Runner:
        return self.compile_open(step, seconds)(NO_SIZES)

    def compile_open(self, step: Step, seconds: dict[str, float]) -> Callable[[Sizes], SizedRunner]:
        target = current_target()
        arguments = (step, target, self.settings.threads, self.settings.tuning, seconds)
        if target.is_sanitized:
            from staticgraph.executor.native.sanitizer.runner import SanitizingRunner, SanitizingTemplate

            return partial(SanitizingRunner, SanitizingTemplate(*arguments), self.arenas)
        return partial(NativeRunner, Template(*arguments), self.arenas)

    def compile_checking_nan(self, step: Step, lower: Lower, seconds: dict[str, float]) -> Runner:
        from staticgraph.executor.nan.check import AlarmedRunner

        return AlarmedRunner(step, lower, self, seconds)
