"""`Bound`: what quantising may cost. Past the default one, a model counts as ruined."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

from opulate.base.errors import ConversionError, InputError
from opulate.converter.quantize.loss import Loss, measure_loss
from opulate.converter.quantize.samples import SampleSource
from opulate.graph import Model, Node, Tensor

MOST_NOISE = 0.3
"""Text models that still worked have shown up to 0.27, and ruined ones 0.39 and more."""
_MOST_MEDIAN_ERROR = 0.9
"""A detector that loses its few objects has little noise, but an error as large as its peak."""
_MOST_DIVERGENCE, _LEAST_AGREEMENT, _LEAST_ROWS = 0.25, 0.8, 16
"""Scores that are past both, over so many rows, are ruined however small their noise."""
_SELECTIONS = ("NonMaxSuppression", "DetectionPostProcess", "TopKFusion", "NonZero")
_FLOORS, _CEILINGS = ("agreement", "cosine"), ("divergence", "noise", "error")

ASK_FOR_INPUTS = "give real inputs, with -i for one or --calibrate for several"


@dataclass(frozen=True)
class Bound:
    """Limits on the figures of a `Loss`, by their names."""

    limits: Mapping[str, float]

    @classmethod
    def of(cls, given: float | Mapping[str, float]) -> Bound:
        limits = given if isinstance(given, Mapping) else {"error": given}
        if not limits or not {*limits} <= {*_FLOORS, *_CEILINGS}:
            names = ", ".join(_FLOORS + _CEILINGS)
            raise InputError(f"a bound has to name some of {names}; found {list(limits)}")
        for name, limit in limits.items():
            most = 1 if name in _FLOORS else math.inf
            if not (isinstance(limit, numbers.Real) and 0 < limit <= most):
                expected = "a share of up to 1" if name in _FLOORS else "a positive number"
                raise InputError(f"the bound on the {name} must be {expected}; found {limit!r}")
        return cls(limits)

    def missed_by(self, loss: Loss) -> str | None:
        for name, limit in self.limits.items():
            if math.isnan(found := getattr(loss, name)):
                raise InputError(f"the {name} cannot be measured: no output has rows of reals")
            if found < limit if name in _FLOORS else found > limit:
                side = "under" if name in _FLOORS else "over"
                return f"the {name} is {found:.3g}, {side} the bound of {limit:g}"
        return None


def require_small_loss(
    original: Model,
    smaller: Model,
    samples: SampleSource,
    loss: Loss,
    *,
    bound: Bound | None = None,
    are_random: bool = False,
) -> None:
    """Raise unless `loss`, which was measured on `samples`, shows that `smaller` still works."""
    if (scores := _scores_of(original, smaller)) is not None:
        loss = measure_loss(*scores, samples)
    if not (cost := bound.missed_by(loss) if bound else _ruin(loss)):
        if bound is None and loss.is_blank:
            raise ConversionError(
                "every output is empty or zero for these inputs, so the cost of quantising is "
                f"unknown; {ASK_FOR_INPUTS}"
            )
    elif are_random:
        raise ConversionError(
            f"random inputs cannot tell whether the smaller model works: on them {cost}, "
            f"but on real ones it may cost far less; {ASK_FOR_INPUTS}"
        )
    else:
        raise ConversionError(
            f"{cost}; leave the costliest nodes in float with --budget and --calibrate, choose a "
            "milder --quantize, or accept the loss with --bound"
        )


def _ruin(loss: Loss) -> str | None:
    for output, noise, answers in zip(loss.outputs, loss.noises, loss.answers, strict=True):
        if noise > MOST_NOISE:
            return (
                f"quantising adds noise of {noise:.3g} to {output.name!r}, "
                f"over the bound of {MOST_NOISE:g}"
            )
        if not (answers and answers.are_scores and answers.rows >= _LEAST_ROWS):
            continue
        if answers.divergence > _MOST_DIVERGENCE and answers.agreement < _LEAST_AGREEMENT:
            return (
                f"quantising leaves {output.name!r} a top-1 agreement of "
                f"{answers.agreement:.0%}, and a divergence of {answers.divergence:.2f}"
            )
    if loss.median_error > _MOST_MEDIAN_ERROR:
        name = max(loss.outputs, key=lambda output: output.share).name
        return f"quantising changes some of {name!r} by {loss.median_error:.0%} of its peak"
    return None


def _scores_of(original: Model, smaller: Model) -> tuple[Model, Model] | None:
    """Both models, cut off before they sort or select, where a near tie reorders all results."""
    if len(original.subgraphs) > 1 or not any(map(_selects, original.nodes)):
        return None
    models = original.copy(), smaller.copy()
    for model in models:
        model.outputs = model.subgraphs[0].outputs = _before_selections(model)
    return models if len(models[0].outputs) == len(models[1].outputs) > 0 else None


def _before_selections(model: Model) -> list[Tensor]:
    scores: list[Tensor] = []
    selected: set[Tensor] = set()
    for node in model.nodes:
        is_late = not selected.isdisjoint(node.inputs)
        if _selects(node) and not is_late:
            scores += [x for x in node.inputs if not x.is_constant and x not in model.inputs]
        if _selects(node) or is_late:
            selected.update(node.outputs)
    return list(dict.fromkeys([*scores, *(y for y in model.outputs if y not in selected)]))


def _selects(node: Node) -> bool:
    return node.op in _SELECTIONS or (node.op == "Where" and len(node.inputs) == 1)
