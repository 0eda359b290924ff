"""Imports the functions and classes that a run names, and describes their failures."""

import sys
import traceback
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from pulse_swarm.rewards.names import CodeName

_HOME = Path.cwd()


def load_object(name: CodeName) -> Any:
    if str(_HOME) not in sys.path:
        sys.path.insert(0, str(_HOME))
    return attrgetter(name.function)(_load_file(name.source) if name.is_file else import_module(name.source))


def summary(error: BaseException) -> str:
    """Returns an error in a line, with the last place in the run's own files that it passed."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == _HOME]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"


@cache
def _load_file(source: str) -> ModuleType:
    """Imports a file once, also if another has imported it already: tools and rewards must see the same objects."""
    stem, path = source.removesuffix(".py"), _HOME / source
    if getattr(sys.modules.get(stem), "__file__", None) == str(path):
        return sys.modules[stem]
    spec = spec_from_file_location(f"{stem}_" if stem in sys.modules else stem, path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
