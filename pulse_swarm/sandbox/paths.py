"""What confined code may read: Python, installed packages and the system's libraries."""

import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/share /usr/local/lib /nix/store
    /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/ca-certificates /etc/crypto-policies
    /dev/zero /dev/random /dev/urandom /proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu
    /System/Library /opt/homebrew/Cellar /private/var/db/timezone
"""


def installed_paths() -> list[Path]:
    """Returns the files and folders of Python and the system. Never a whole prefix, which may be a project's folder."""
    prefixes = (Path(prefix, part) for prefix in {sys.prefix, sys.base_prefix} for part in ("lib", "ssl", "pyvenv.cfg"))
    libraries = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
    packages = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    found = [*map(Path, (*_SYSTEM.split(), *libraries, *packages, sys.executable)), *prefixes, Path(sys.prefix, "bin")]
    return sorted({path.resolve() for path in found if path.exists()})


def loose_modules() -> dict[str, Path]:
    """Returns the modules and packages of editable installs and PYTHONPATH, by their file names.

    The folders that hold them are not readable, since a project's folder also has its runs and their keys.
    """
    installed, found = installed_paths(), dict[str, Path]()
    for path in _importable():
        is_module = path.suffix in (".py", ".so", ".dist-info", ".egg-info") or _exists(path / "__init__.py")
        if is_module and path.stem not in sys.stdlib_module_names and _exists(path):
            found.setdefault(path.name, path.resolve())
    return {name: path for name, path in found.items() if not any(map(path.is_relative_to, installed))}


def _importable() -> Iterator[Path]:
    installed = installed_paths()
    for folder in (Path(entry).resolve() for entry in sys.path):
        if folder.is_dir() and not any(map(folder.is_relative_to, installed)):
            yield from sorted(folder.glob("*"))
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools maps such packages one by one
            yield from map(Path, getattr(module, "MAPPING", {}).values())


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except PermissionError:
        return False
