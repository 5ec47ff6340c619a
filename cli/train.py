"""`opulate train`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import get_args

import click
from rich import progress

from opulate.base.errors import OpulateError
from opulate.base.files import real_path
from opulate.base.guard import allow_replacing, claim_output
from opulate.cli.console import console, json_option, print_json, say
from opulate.cli.options import FILE, model_argument
from opulate.graph import Model, load
from opulate.graph.display import counted
from opulate.inputs.batches import Batches
from opulate.training.derive import Optimizer, for_training
from opulate.training.losses import Loss
from opulate.training.trainer import Trainer


@click.command()
@model_argument
@click.option(
    "-i",
    "--input",
    "sources",
    metavar="[NAME=]FILE",
    multiple=True,
    help="All samples of an input: .npy, .npz or raw .bin. Repeat for several.",
)
@click.option("--loss", type=click.Choice(get_args(Loss)), help="Add it to an inference model.")
@click.option("--optimizer", type=click.Choice(get_args(Optimizer)), help="With --loss.  [adam]")
@click.option(
    "--trainable", metavar="NAME", multiple=True, help="With --loss: a node, or a pattern."
)
@click.option("--epochs", type=click.IntRange(1), default=1, show_default=True)
@click.option("--learning-rate", "--lr", type=click.FloatRange(0), help="[default: the model's]")
@click.option("--batch-size", type=click.IntRange(1), help="If the model leaves it open.  [32]")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="In each epoch.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), help="Of shuffling and Dropout.")
@click.option("-o", "--output", type=FILE, help="Save the training graph, from which to go on.")
@click.option("--inference-output", type=FILE, help="Save the trained network alone.")
@click.option("--allow-device-faults", is_flag=True, help="Write files for opulate alone.")
@click.option("--backend", default="auto", help="auto, numpy, jit or a plugin's provider.")
@click.option("--threads", type=int, help="[default: all cores, up to 8]")
@json_option
def command(
    path: Path,
    sources: Sequence[str],
    loss: Loss | None,
    optimizer: Optimizer | None,
    trainable: Sequence[str],
    epochs: int,
    learning_rate: float | None,
    batch_size: int | None,
    shuffle: bool,
    seed: int | None,
    output: Path | None,
    inference_output: Path | None,
    allow_device_faults: bool,
    backend: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Train a training graph; or with --loss, make one of an inference model.

    With --loss and no inputs, it only writes that graph, for a device to train.
    A loss that is not finite stops the run, and nothing is saved.
    """
    if not sources and not (loss and output):
        raise click.UsageError("Missing option '-i' / '--input'.")
    graph = _graph(path, loss, optimizer, trainable, allow_device_faults)
    trainer = Trainer(graph, backend, threads, seed=seed)
    network = partial(trainer.inference_model, allow_device_faults=allow_device_faults)
    _claim_outputs(None if loss else path, output, inference_output)
    if learning_rate is not None:
        trainer.learning_rate = learning_rate
    if output and not sources:
        trainer.model().save(output)
        print_json({"model": str(path), "steps": 0}) if as_json else say(f"Saved {output}")
        return
    if inference_output:
        network()  # if there is none, say so before the work is done
    batches = Batches(trainer.inputs, sources, batch_size, (seed or 0) if shuffle else None)
    if not as_json:
        sizes = f"{counted(len(batches), 'step')} of {counted(batches.size, 'sample')}"
        say(f"{path}: {sizes} an epoch" + f", leaving out {batches.spare}" * bool(batches.spare))
    reports = [_report(trainer, batches, at, epochs, as_json) for at in range(1, epochs + 1)]
    for target, model in (output, trainer.model), (inference_output, network):
        if target:
            model().save(target)
            say(f"Saved {target}", stderr=as_json)
    if as_json:
        print_json({"model": str(path), "steps": len(batches) * epochs, "epochs": reports})
    elif not (output or inference_output):
        say("Nothing is saved without --output or --inference-output.")


def _graph(
    path: Path,
    loss: Loss | None,
    optimizer: Optimizer | None,
    trainable: Sequence[str],
    allow_device_faults: bool,
) -> Model:
    if loss:
        return for_training(
            path,
            loss=loss,
            optimizer=optimizer or "adam",
            trainable=trainable or None,
            allow_device_faults=allow_device_faults,
        )
    if optimizer or trainable:
        raise click.UsageError("--optimizer and --trainable need --loss.")
    return load(path)


def _report(
    trainer: Trainer, batches: Batches, epoch: int, epochs: int, is_quiet: bool
) -> dict[str, float]:
    start, label = time.perf_counter(), f"Epoch {epoch}/{epochs}"
    loss = fmean(_epoch(trainer, batches, label))
    seconds = time.perf_counter() - start
    if not is_quiet:
        say(f"{label}: loss {loss:.6g}, {seconds:.2f} s")
    return {"epoch": epoch, "loss": loss, "seconds": seconds}


def _claim_outputs(
    checkpoint: Path | None, output: Path | None, inference_output: Path | None
) -> None:
    if inference_output:
        claim_output(inference_output)
        if output and real_path(output) == real_path(inference_output):
            raise click.UsageError("--output and --inference-output name the same file.")
    if output:
        if checkpoint and output.exists() and output.samefile(checkpoint):
            allow_replacing(checkpoint)  # training goes on from it
        claim_output(output)


def _epoch(trainer: Trainer, batches: Batches, label: str) -> list[float]:
    errors, losses = console(stderr=True), list[float]()
    with progress.Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=len(batches))
        for step, batch in enumerate(batches, 1):
            try:
                losses.append(trainer.step(batch))
            except OpulateError as error:
                place = f"{label.lower()}, step {step}"
                raise click.ClickException(f"{place}: {error}; nothing was saved") from error
            bar.update(task, advance=1, description=f"{label}, loss {losses[-1]:<8.4g}")
    return losses
