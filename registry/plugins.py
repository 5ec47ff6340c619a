"""Finding and importing plugins. Nothing here ever looks at a model."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opulate.registry.table import checkpoint, registering_as, roll_back
from opulate.schema.errors import PluginError
from opulate.schema.files import PathLike

ENTRY_POINT_GROUP = "opulate.plugins"

_lock = threading.RLock()
_started = _finished = False
_failures: list[PluginError] = []
_requested: list[tuple[str, str | None]] = []
"""Each `load_plugin` target, with the module that it added to `sys.modules`."""


class PluginWarning(UserWarning):
    """An installed plugin could not be loaded; opulate goes on without it."""


def discover() -> None:
    """Import the installed plugins, once."""
    global _started, _finished
    if _finished:
        return
    with _lock:
        if _started:  # a plugin is using the registry while it is imported
            return
        _started = True
        from importlib.metadata import entry_points  # slow to import

        try:
            for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda p: p.name):
                try:
                    _import(point.name, point.load)
                except PluginError as error:
                    _failures.append(error)
                    warnings.warn(str(error), PluginWarning, stacklevel=2)
        finally:
            _finished = True


def plugin_failures() -> tuple[PluginError, ...]:
    """Why installed plugins were left out."""
    discover()
    return tuple(_failures)


def requested_plugins() -> tuple[str, ...]:
    """What `load_plugin` was given, so that another process can load the same."""
    return tuple(target for target, _ in _requested)


def load_plugin(plugin: PathLike) -> None:
    """Import a plugin by module name, or from a .py file. Loading it again does nothing."""
    discover()
    target = os.fspath(plugin)
    is_file = target.endswith(".py") or Path(target).name != target
    if is_file:
        target = str(Path(target).resolve())
    with _lock:
        if target in requested_plugins():
            return
        before = set(sys.modules)
        if is_file:
            module = _import(Path(target).name, lambda: _import_file(Path(target)))
        else:
            module = _import(target, lambda: importlib.import_module(target))
        name = getattr(module, "__name__", target)
        _requested.append((target, None if name in before else name))


@contextmanager
def scoped_registrations() -> Iterator[None]:
    """Undo, at the end of the block, all that was registered in it. The scope is process-wide."""
    discover()
    mark, loaded = checkpoint(), len(_requested)
    try:
        yield
    finally:
        roll_back(mark)
        for _, module in _requested[loaded:]:
            sys.modules.pop(module or "", None)  # so that loading it again registers it again
        del _requested[loaded:]


def _import(name: str, load: Callable[[], object]) -> object:
    try:
        with registering_as(name):
            return load()
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"plugin {name!r} failed to load: {type(error).__name__}: {error}"
        ) from error


def _import_file(path: Path) -> object:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
