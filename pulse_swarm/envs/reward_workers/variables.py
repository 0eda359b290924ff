"""The environment variables that reward code gets: those that Python needs, and those that the user names."""

import os
from collections.abc import Collection

from pulse_swarm.errors import UserError

_PASSED = frozenset(
    """
    PATH HOME TMPDIR TZ LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_NUMERIC LC_TIME
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONUTF8 PYTHONIOENCODING PYTHONHASHSEED VIRTUAL_ENV
    LD_LIBRARY_PATH DYLD_LIBRARY_PATH SSL_CERT_FILE SSL_CERT_DIR
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS NUMBA_NUM_THREADS CUDA_VISIBLE_DEVICES
    """.split()  # noqa: SIM905
)


def reward_variables(named: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _PASSED or name in named}


def check_variables(named: Collection[str]) -> None:
    """Raises `UserError` for a name that is not set. A value is never repeated, in case one was given."""
    for name in named:
        if "=" in name or name not in os.environ:
            raise UserError(
                f"--reward-env takes the name of a variable that is set. Export {name.partition('=')[0]}, and name it."
            )
