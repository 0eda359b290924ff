"""How a command starts and stops: signals, exit statuses, and errors without tracebacks."""

import asyncio
import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn, TypeVar

from pulse_swarm import __version__
from pulse_swarm.errors import DamageError, UserError

Result = TypeVar("Result")

VARIABLE_PREFIX = "PULSE_"

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXPLAINABLE = (UserError, DamageError, OSError)  # the last: a full disk, a missing permission


class StopRequested(BaseException):
    """A signal has asked the command to stop. `status` is the exit status that a shell expects for it."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


def run_command(module: str, *, takes_invite: bool = False) -> None:
    """Runs the module's Typer `app`.

    Until a command has something to clean up, a signal ends it on the spot. That is the only clean way out of
    importing torch, where an exception can turn into another error or an abort.
    """
    _on_stop_signals(_exit_now)
    if takes_invite:
        _restart_without_invite()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may have letters that the locale lacks
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # the CPU runs what Apple's GPU cannot
    gc.disable()  # until `run_interruptibly`: collecting garbage takes a third of the time to import torch
    try:
        command_of(module)()
    except ExceptionGroup as group:  # from a task group
        if group.split(_EXPLAINABLE)[1] is not None:
            raise
        _fail(_first(group))
    except _EXPLAINABLE as error:
        _fail(error)
    except StopRequested as stop:
        sys.exit(stop.status)


def command_of(module: str) -> Any:
    """Returns the module's command, with --version and a variable for each flag: --max-disk has PULSE_MAX_DISK."""
    import typer
    from typer.main import get_command

    def bind(command: Any) -> None:
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            flag = max(option.opts, key=len)
            option.envvar, option.show_envvar = VARIABLE_PREFIX + flag.lstrip("-").replace("-", "_").upper(), True
        for subcommand in getattr(command, "commands", {}).values():
            bind(subcommand)

    def show_version(is_asked: bool) -> None:
        if is_asked:
            print(f"pulse-swarm {__version__}")
            raise typer.Exit

    option = typer.Option(False, "--version", help="Show the version and exit.", is_eager=True, callback=show_version)

    @(holder := typer.Typer(add_completion=False)).command()
    def versioned(version: bool = option) -> None:
        """Exists only to have Typer build the flag, which is handled before the required ones and has no variable."""

    bind(command := get_command(import_module(module).app))
    flag = get_command(holder).params[0]
    flag.expose_value = False
    command.params.append(flag)
    return command


def start_collecting_garbage() -> None:
    """Turns the garbage collector on after the imports, and freezes their objects so that it skips them.

    They are unfrozen at exit, or extensions such as Triton's would report each of theirs as leaked.
    """
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)


@contextmanager
def cleaning_up_on_stop() -> Iterator[None]:
    """Makes a stop signal raise `StopRequested` inside the block, so that `finally` blocks run."""

    def raise_stop(number: int, _frame: FrameType | None) -> None:
        _on_stop_signals(_exit_now)
        raise StopRequested(number)

    _on_stop_signals(raise_stop)
    try:
        yield
    finally:
        _on_stop_signals(_exit_now)


def run_interruptibly(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs `work`. A stop signal cancels it and then raises `StopRequested`. A second Ctrl-C exits at once."""
    start_collecting_garbage()
    received: list[int] = []
    outer_handler = signal.getsignal(signal.SIGINT)

    async def supervise() -> Result:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def on_signal(number: int, frame: FrameType | None) -> None:
            if not received and not loop.is_closed():
                loop.call_soon_threadsafe(task.cancel)
            elif number == signal.SIGINT and number in received:
                _exit_now(number, frame)
            received.append(number)

        _on_stop_signals(on_signal)
        return await work

    try:
        return asyncio.run(supervise())
    except asyncio.CancelledError:
        raise StopRequested(received[0]) from None
    finally:
        if not received:
            _on_stop_signals(outer_handler)


def run_until_stopped(work: Coroutine[Any, Any, Result]) -> Result | None:
    """Runs a service, for which a stop signal is a normal end. Then it returns None."""
    with suppress(StopRequested):
        return run_interruptibly(work)
    return None


def restart(arguments: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replaces this process with a new one of the same command, which frees all that it holds."""
    start = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    is_script = start[1:] == sys.argv[:1] and os.access(sys.argv[0], os.X_OK)  # which keeps the process's name
    program = sys.argv[:1] if is_script else [sys.executable, *start[1:]]
    sys.stdout.flush()
    os.execve(program[0], [*program, *arguments], variables)


def printable(text: str, keep: str = "") -> str:
    """Escapes control characters, so that text from a peer or a model cannot steer the terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def _restart_without_invite() -> None:
    """Moves `--invite` from the command line, which every user of the machine can read, to the environment."""
    arguments, invite = sys.argv[1:], None
    while found := [place for place, word in enumerate(arguments) if word.partition("=")[0] == "--invite"]:
        _, equals, invite = arguments.pop(found[0]).partition("=")
        if not equals and found[0] == len(arguments):
            return  # the parser says that it lacks a value
        invite = invite if equals else arguments.pop(found[0])
    if invite is not None:
        restart(arguments, os.environ | {f"{VARIABLE_PREFIX}INVITE": invite})


def _fail(error: BaseException) -> NoReturn:
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += "\nThe disk is full. Nothing that was stored is harmed: free some space, and run this again."
    sys.exit("error: " + printable(message, keep="\n"))


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, handler)


def _exit_now(number: int, _frame: FrameType | None) -> NoReturn:
    if os.isatty(1):
        os.write(1, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(128 + number)
