"""The `opulate` command. Each subcommand is the `command` of the module of its name."""

from __future__ import annotations

import atexit
import dataclasses
import gc
import importlib
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import opulate
from opulate.base.errors import OpulateError, printable
from opulate.base.guard import guarding, note_read
from opulate.base.limits import Limits, current_limits
from opulate.cli.console import owes_json, print_json
from opulate.registry import load_plugin

COMMANDS = (
    *("run", "inspect", "view", "bench", "profile", "train"),
    *("convert", "check", "compare", "app", "kernel"),
    *("extract", "dump", "pack", "ops"),
)

_INTERRUPTED = 130  # what shells report for Ctrl-C


def _load_plugins(context: click.Context, option: click.Parameter, plugins: Sequence[str]) -> None:
    for plugin in plugins:
        # Unlike `python -m`, a script does not look for modules in the current folder.
        package = plugin.partition(".")[0]
        if package.isidentifier() and (Path(package).is_dir() or Path(f"{package}.py").is_file()):
            sys.path.append(str(Path.cwd()))
        load_plugin(plugin)
        note_read(Path(getattr(sys.modules.get(plugin), "__file__", None) or plugin))


_PLUGIN = click.Option(
    ["--plugin"],
    metavar="MODULE_OR_FILE",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_load_plugins,
    help="Import a plugin first. Repeat for several.",
)


def _apply_limits(context: click.Context, option: click.Parameter, settings: Sequence[str]) -> None:
    names, changes = [field.name for field in dataclasses.fields(Limits)], {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in names:
            raise click.BadParameter(f"expected one of {', '.join(names)}, found {name!r}")
        if not re.fullmatch(r"[1-9][\d,]{0,24}", value):
            raise click.BadParameter(f"{name}: expected a positive whole number, found {value!r}")
        changes[name] = int(value.replace(",", ""))
    context.find_root().with_resource(dataclasses.replace(current_limits(), **changes).in_force())


_LIMIT = click.Option(
    ["--limit"],
    metavar="NAME=VALUE",
    multiple=True,
    expose_value=False,
    callback=_apply_limits,
    help="Change a safety limit. Repeat for several.",
)


def _apply_encoding(context: click.Context, option: click.Parameter, name: str | None) -> None:
    if name is not None:
        from opulate.inputs.text import reading_as

        try:
            context.find_root().with_resource(reading_as(name))
        except OpulateError as error:
            raise click.BadParameter(str(error)) from None


_ENCODING = click.Option(
    ["--encoding"],
    metavar="NAME",
    expose_value=False,
    callback=_apply_encoding,
    help="The encoding of text files that are not Unicode, such as gbk or cp1252.",
)


class _Commands(click.Group):
    """Imports a command only when it is asked for, so that none pays for the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        command.name = cmd_name
        if _PLUGIN not in command.params:
            command.params += [_ENCODING, _LIMIT, _PLUGIN]
        return command


@click.group(
    "opulate",
    cls=_Commands,
    params=[_PLUGIN],
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(opulate.__version__, message="opulate %(version)s")
@click.pass_context
def _opulate(context: click.Context) -> None:
    """Run, inspect, edit and convert MindSpore Lite .ms models."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code: 1 for a fault, 2 for wrong usage."""
    if arguments is None:
        # What is imported lasts as long as the process, so never search it for garbage.
        gc.freeze()
        atexit.register(gc.freeze)
    owes_json.set("--json" in (sys.argv[1:] if arguments is None else arguments))
    try:
        with warnings.catch_warnings(), guarding():
            warnings.showwarning = _show_warning
            code = _opulate.main(arguments, "opulate", standalone_mode=False)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "opulate"
        return _fail(f"{error.format_message()} (see `{path} --help`)", error.exit_code)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (OpulateError, OSError) as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {str(error) or 'this needs more than the system will give'}")
    except (click.Abort, KeyboardInterrupt):
        return _fail("interrupted", _INTERRUPTED)
    except SystemExit as stop:  # click's and rich's answer to a closed pipe
        code = stop.code
    return code if isinstance(code, int) else 0


def _fail(message: str, code: int = 1) -> int:
    _say("error", message)
    if owes_json.get():
        print_json({"error": message, "exit_code": code})
    return code


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> None:
    line = " ".join(part.strip() for part in message.split("\n"))
    click.echo(f"{click.style(kind, bold=True)}: {printable(line)}", err=True)
