"""The bound on what quantising may cost, past which a model counts as ruined."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter.quantize.loss import Loss, measure_loss
from opulate.graph import Model, Node, Tensor
from opulate.runtime.feeds import Feeds

MOST_NOISE = 0.3
"""On real inputs, MiniLM and distilgpt2 work at up to 0.27, and are ruined at 0.39 and more."""
_MOST_MEDIAN_ERROR = 0.9
"""A detector that loses its few objects has little noise, but an error as large as its peak."""
_MOST_SAMPLES = 16
_SELECTIONS = ("NonMaxSuppression", "DetectionPostProcess", "TopKFusion", "NonZero")

ASK_FOR_INPUTS = "give real inputs, with -i for one or --calibrate for several"


def some_of(samples: Sequence[Feeds]) -> Sequence[Feeds]:
    """Enough samples to measure on, from all over: a folder's first files may be of one class."""
    return samples[:: math.ceil(len(samples) / _MOST_SAMPLES) or 1]


def require_small_loss(
    original: Model,
    smaller: Model,
    samples: Sequence[Feeds],
    loss: Loss,
    *,
    most_noise: float | None = None,
    are_random: bool = False,
) -> None:
    """Raise unless `loss`, which was measured on `samples`, shows that `smaller` still works."""
    if (scores := _scores_of(original, smaller)) is not None:
        loss = measure_loss(*scores, samples)
    bound = MOST_NOISE if most_noise is None else most_noise
    if loss.noise > bound:
        name = loss.outputs[loss.noises.index(loss.noise)].name
        cost = f"quantising adds noise of {loss.noise:.3g} to {name!r}, over the bound of {bound:g}"
    elif most_noise is None and loss.median_error > _MOST_MEDIAN_ERROR:
        name = max(loss.outputs, key=lambda output: output.share).name
        cost = f"quantising changes some of {name!r} by {loss.median_error:.0%} of its peak"
    elif most_noise is None and loss.is_blank:
        raise ConversionError(
            "every output is empty or zero for these inputs, so the cost of quantising is unknown; "
            + ASK_FOR_INPUTS
        )
    else:
        return
    if are_random:
        raise ConversionError(
            f"random inputs cannot tell whether the smaller model works: on them {cost}, "
            f"but on real ones it may cost far less; {ASK_FOR_INPUTS}"
        )
    raise ConversionError(
        f"{cost}; leave the costliest nodes in float with --budget and --calibrate, choose a "
        "milder --quantize, or accept the loss with --max-noise"
    )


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
