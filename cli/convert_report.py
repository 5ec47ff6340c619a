"""What `opulate convert` tells as it goes: lines and tables, or one JSON document at the end."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from opulate.base.errors import within_memory
from opulate.cli.console import console, plain, print_json, print_table, say
from opulate.converter.checking.trial import Trial
from opulate.converter.checking.verdict import OutputError
from opulate.converter.checking.verify import Verification
from opulate.converter.device import Fault
from opulate.converter.pipeline import PortabilityWarning
from opulate.converter.quantize.answers import Answers
from opulate.converter.quantize.budget import Fit
from opulate.converter.quantize.loss import Loss, constant_bytes
from opulate.graph import Model
from opulate.graph.display import counted, format_bytes

_STORAGE = {
    "float32": "float32 weights",
    "float16": "float16 weights",
    "weights": "integer weights",
    "dynamic": "dynamic int8",
    "int8": "full int8",
}
_FIGURES = {
    "agreement": (">top-1 agreement", ".1%"),
    "divergence": (">KL divergence", ".3g"),
    "cosine": (">cosine", ".4f"),
    "noise": (">noise", ".2e"),
}


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._document: dict[str, Any] = {"verified": [], "unverified": [], "opulate_only": []}
        self._verdicts: list[str] = []

    def announce(self, doing: str) -> None:
        say(f"{doing}...", style="dim", stderr=True)

    @contextmanager
    def step(self, doing: str) -> Iterator[None]:
        """A spinner on a terminal, and one line in a log."""
        errors = console(stderr=True)
        if not errors.is_terminal:
            self.announce(doing)
        spinner = errors.status(plain(doing)) if errors.is_terminal else nullcontext()
        with spinner, within_memory(doing):
            yield

    def verification(self, found: Verification) -> None:
        if found.why_not:
            self.unverified(found.why_not)
        elif found.outputs:
            verdict = "Differs from" if found.has_failed else "Verified against"
            basis = "node by node" if found.is_rounding else f"tolerance {found.tolerance:g}"
            self._table(f"{verdict} {found.runtime} ({basis})", found.outputs)
            entry: dict[str, Any] = {"runtime": found.runtime, "tolerance": found.tolerance}
            self._verdicts.append(f"verified against {found.runtime}")
            if found.is_rounding and found.node:
                entry |= {"noise": found.noise, "worst_node": found.node._asdict()}
                self._verdicts[-1] += " node by node"
                self.note(
                    f"the model amplifies rounding: {found.runtime} differs from itself by "
                    f"{found.noise:.2g}, and no node is off by more than {found.node.share:.2g}"
                )
            self._document["verified"].append(entry | {"outputs": _rows(found.outputs)})

    def unverified(self, reason: str, *, is_asked: bool = False) -> None:
        self._document["unverified"].append(reason)
        if not is_asked:
            warnings.warn(f"could not verify: {reason}", stacklevel=2)
        elif not self._as_json:
            say(f"Not verified: {reason}")

    def trial(self, trial: Trial) -> None:
        self._document["ran_on"] = trial.version
        self._verdicts.append(f"ran on MindSpore Lite {trial.version}")
        if trial.problem:
            self.note(str(trial))

    def loss(self, kind: str, loss: Loss, basis: str) -> None:
        sizes = f"{format_bytes(loss.bytes_before)} to {format_bytes(loss.bytes_after)}"
        share = loss.bytes_after / loss.bytes_before
        title = f"With {_STORAGE[kind]}: {sizes} ({share:.0%}); measured on {basis}"
        figures = list(map(_figures, loss.answers, loss.noises))
        self._table(title, loss.outputs, figures)
        self._verdicts = [f"{verdict} before quantising" for verdict in self._verdicts]
        rows = [row | more for row, more in zip(_rows(loss.outputs), figures, strict=True)]
        self._document["quantized"] = {
            "kind": kind,
            "measured_on": basis,
            "bytes_before": loss.bytes_before,
            "bytes_after": loss.bytes_after,
            "outputs": rows,
        }

    def fit(self, fit: Fit) -> None:
        self._document["float_nodes"] = dict(fit.float_nodes)
        if not self._as_json:
            title = f"Within the budget, with {counted(len(fit.float_nodes), 'node')} left in float"
            rows = [(name, f"{cost:.2e}") for name, cost in fit.float_nodes.items()]
            print_table(("node", ">its own error"), rows, title) if rows else say(title)

    def faults(self, faults: Sequence[Fault]) -> None:
        for fault in faults:
            if not fault.can_fail:
                self.note(str(fault))
                continue
            self._document["opulate_only"].append(str(fault))
            is_sure = fault.rule.severity == "error"
            lead = "only opulate can run this" if is_sure else "this can fail on a device"
            warnings.warn(f"{lead}: {fault}", PortabilityWarning, stacklevel=2)

    def note(self, text: str) -> None:
        say(f"note: {text}", stderr=True)

    def written(self, source: Path, output: Path, model: Model) -> None:
        size = output.stat().st_size
        if self._as_json:
            print_json({"source": source, "output": output, "bytes": size} | self._document)
        else:
            contents = format_bytes(size)
            if output.suffix.lower() != ".onnx":
                weights = constant_bytes(model)
                contents += f" and {format_bytes(weights)} of weights beside it" * (weights > size)
                contents += f", {counted(len(model.nodes), 'node')}"
            doubts = [f"NOT VERIFIED: {reason}" for reason in self._document["unverified"][:1]]
            parts = [f"Wrote {output}: {contents}", *self._verdicts, *doubts]
            say("; ".join(parts), style="bold yellow" if doubts else "")

    def _table(
        self,
        title: str,
        outputs: Sequence[OutputError],
        figures: Sequence[Mapping[str, float]] = (),
    ) -> None:
        columns = {
            "output": [output.name for output in outputs],
            **{
                header: [f"{row[name]:{form}}" if name in row else "" for row in figures]
                for name, (header, form) in _FIGURES.items()
                if any(name in row for row in figures)
            },
            ">max error": [f"{output.max_error:.2e}" for output in outputs],
            ">relative": [f"{output.share:.2e}" for output in outputs],
            "": [output.note for output in outputs],
        }
        shown = {header: cells for header, cells in columns.items() if cells}
        if not self._as_json:
            print_table(list(shown), zip(*shown.values(), strict=True), title)


def _figures(answers: Answers | None, noise: float) -> dict[str, float]:
    names = ("agreement", "divergence", "cosine") if answers and answers.are_scores else ["cosine"]
    return {name: getattr(answers, name) for name in names if answers} | {"noise": noise}


def _rows(outputs: Sequence[OutputError]) -> list[dict[str, Any]]:
    return [
        {"name": o.name, "max_error": o.difference.max_error, "relative_error": o.share}
        for o in outputs
    ]
