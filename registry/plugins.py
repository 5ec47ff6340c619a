"""Finding and importing plugins. Nothing here ever looks at a model."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opulate.base.errors import PluginError
from opulate.base.files import PathLike
from opulate.base.forking import Lock, delaying_forks
from opulate.registry.deferred import import_deferred
from opulate.registry.table import checkpoint, registering_as, roll_back

ENTRY_POINT_GROUP = "opulate.plugins"

_lock = Lock()
_started = _finished = False
_failures: list[PluginError] = []
_requested: list[str] = []


class PluginWarning(UserWarning):
    """opulate goes on without something: a plugin that fails to load, or an unknown attribute."""


def discover() -> None:
    """Complete the registry: import every built-in operator, and the installed plugins."""
    import_deferred()
    import_installed()


def import_installed() -> None:
    """Import the installed plugins, once."""
    global _started, _finished
    if _finished:
        return
    with _lock, delaying_forks():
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
        finally:
            _finished = True
    for failure in _failures:  # last, since a filter may turn a warning into an error
        warnings.warn(str(failure), PluginWarning, stacklevel=2)


def plugin_failures() -> tuple[PluginError, ...]:
    """Why installed plugins were left out."""
    discover()
    return tuple(_failures)


def requested_plugins() -> tuple[str, ...]:
    """What `load_plugin` was given, so that another process can load the same."""
    return tuple(_requested)


def load_plugin(plugin: PathLike) -> None:
    """Import a plugin by module name, or from a .py file. Loading it again does nothing."""
    discover()
    target = os.fspath(plugin)
    is_file = target.endswith(".py") or Path(target).name != target
    if is_file:
        target = str(Path(target).resolve())
    with _lock, delaying_forks():
        if target in _requested:
            return
        if is_file:
            _import(Path(target).name, lambda: _import_file(Path(target)))
        else:
            _import(target, lambda: importlib.import_module(target))
        _requested.append(target)


@contextmanager
def scoped_registrations() -> Iterator[None]:
    """Undo, at the end of the block, all that was registered in it. The scope is process-wide."""
    discover()
    undo, loaded = _undo_point(), len(_requested)
    try:
        yield
    finally:
        undo()
        del _requested[loaded:]


def _undo_point() -> Callable[[], None]:
    """A function that drops what is registered from now on."""
    mark, before = checkpoint(), set(sys.modules)

    def undo() -> None:
        modules = roll_back(mark)
        packages = {module.partition(".")[0] for module in modules} - before
        for name in sys.modules.keys() - before:
            if name in modules or name.partition(".")[0] in packages:
                del sys.modules[name]  # so that importing it again registers it again

    return undo


def _import(name: str, load: Callable[[], object]) -> None:
    """Credit what `load` registers to the plugin `name`, and drop it all if that fails."""
    undo = _undo_point()
    try:
        with registering_as(name):
            load()
    except (Exception, SystemExit) as error:
        undo()
        cause = error if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
        raise PluginError(f"plugin {name!r} failed to load: {cause}") from error


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise PluginError(f"there is no file {path}")
    name = path.stem.replace(".", "_")
    # The file must not take the place of a module that has its name, such as numpy.
    while (origin := _origin(name)) is not None and Path(origin).resolve() != path:
        name += "_"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise PluginError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _origin(name: str) -> str | None:
    """The file that `import name` would give: "" for a module without one, None for no module."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or ""
    spec = importlib.util.find_spec(name)
    return (spec.origin or "") if spec else None
