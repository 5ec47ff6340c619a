"""The options of `opulate convert` that make a model smaller."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import click

from opulate.base.errors import InputError
from opulate.cli.convert_flags import LiteFlags
from opulate.cli.official import with_options
from opulate.converter.quantize.bound import MOST_NOISE, Bound
from opulate.converter.quantize.budget import Fit
from opulate.converter.quantize.config import load_config
from opulate.converter.quantize.folders import SampleFiles
from opulate.converter.quantize.recipe import Recipe
from opulate.inputs.images import ImageOptions

_KINDS = "float32", "float16", "weights", "dynamic", "int8"


@dataclass(frozen=True)
class QuantizeFlags:
    quantize: str | None
    bits: int | None
    group_size: int | None
    skip: Sequence[str]
    calibrate: Sequence[str]
    budget: float | Mapping[str, float] | None
    bound: float | Mapping[str, float] | None
    max_noise: float | None

    def stated_bound(self) -> Bound | None:
        if self.max_noise is not None and math.isnan(self.max_noise):
            raise click.UsageError("--max-noise must be a number")
        limits = {} if self.max_noise is None else {"noise": self.max_noise}
        limits |= Bound.of(self.bound).limits if self.bound else {}
        return Bound(limits) if limits else None

    def recipe(
        self,
        image: ImageOptions,
        lite: LiteFlags,
        has_nhwc_bytes: bool,
        on_fit: Callable[[Fit], None],
    ) -> Recipe | None:
        recipe = self._asked_for(lite, has_nhwc_bytes)
        if self.calibrate:
            if recipe is None or recipe.calibration.places:
                raise click.UsageError(
                    "--calibrate needs --quantize, or a configuration without samples"
                )
            recipe = replace(recipe, calibration=SampleFiles(self.calibrate, image))
        elif self.quantize == "int8":
            raise click.UsageError(
                "--quantize int8 needs typical inputs: give them with --calibrate"
            )
        if self.stated_bound() and not recipe:
            raise click.UsageError(f"--{'bound' if self.bound else 'max-noise'} needs --quantize")
        if self.budget is None:
            return recipe
        if not (recipe and recipe.calibration.places) or recipe.kind.startswith("float"):
            raise click.UsageError("--budget needs --calibrate, and --quantize to integers")
        return replace(recipe, budget=self.budget, on_fit=on_fit)

    def _asked_for(self, lite: LiteFlags, has_nhwc_bytes: bool) -> Recipe | None:
        given = {"bits": self.bits, "group_size": self.group_size}
        options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        if options and self.quantize != "weights":
            raise click.UsageError("--bits and --group-size need --quantize weights")
        if self.skip and self.quantize not in _KINDS[2:]:
            raise click.UsageError("--skip needs --quantize to integers")
        options |= {"skip": self.skip} if self.skip else {}
        recipes = {"--quantize": Recipe(self.quantize, options)} if self.quantize else {}
        if lite.fp16 == "on" and self.quantize != "float16":
            recipes["--fp16"] = Recipe("float16")
        if lite.config_file:
            config = load_config(lite.config_file)
            if recipe := Recipe.from_config(config, has_nhwc_bytes=has_nhwc_bytes):
                recipes["--configFile"] = recipe
        if len(recipes) > 1:
            raise click.UsageError(f"{' and '.join(recipes)} each ask for a quantisation; give one")
        return next(iter(recipes.values()), None)


def _limits(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    """From "agreement=97%,divergence=0.1", or from a bare number for the error."""
    parts = [part.rpartition("=") for text in texts for part in text.split(",")]
    try:
        limits = {
            name.strip(): float(number.removesuffix("%")) / (100 if "%" in number else 1)
            for name, _, number in parts
        }
        found = limits[""] if list(limits) == [""] else limits
        return Bound.of(found) and found if parts else None
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    except ValueError:
        raise click.BadParameter("expected a limit such as agreement=97% or cosine=0.98") from None


def quantize_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, which `command` takes as one `QuantizeFlags` called `quantizing`."""

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        flags = QuantizeFlags(*(given.pop(field.name) for field in fields(QuantizeFlags)))
        command(quantizing=flags, **given)

    limits: dict[str, Any] = {"metavar": "[FIGURE=]LIMIT", "multiple": True, "callback": _limits}
    options = [
        click.option(
            "--quantize",
            type=click.Choice(_KINDS, case_sensitive=False),
            help="Store weights as floats or as integers; or compute in int8 too, on ranges that "
            "are found as it runs (dynamic) or from samples (int8).",
        ),
        click.option("--bits", type=int, help="For --quantize weights: 2 to 16.  [default: 8]"),
        click.option("--group-size", type=int, help="So many weights share a scale, such as 32."),
        click.option("--skip", metavar="NODE", multiple=True, help="Leave this node as it is."),
        click.option(
            "--calibrate",
            metavar="[NAME=]PATH",
            multiple=True,
            help="Typical inputs, to calibrate and measure on: a folder, or an array of samples.",
        ),
        click.option(
            "--budget",
            help="Leave in float the nodes that cost most, until the loss on --calibrate is within "
            "this. FIGURE is agreement, divergence, cosine, noise or, by default, error.",
            **limits,
        ),
        click.option("--bound", help="Fail if the loss is past this, as for --budget.", **limits),
        click.option(
            "--max-noise",
            type=click.FloatRange(0),
            help=f"As --bound noise=LIMIT.  [default: {MOST_NOISE}]",
        ),
    ]
    return with_options(with_flags, options)
