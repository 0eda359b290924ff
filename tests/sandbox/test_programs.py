"""What a program in the sandbox can and cannot do, tried on this test's own files, processes and loopback sockets."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from pulse_swarm.rewards import run_python
from pulse_swarm.sandbox.limits import PROGRAM_OUTPUT_BYTES
from support.processes import is_running, wait_until

REFUSED = "PermissionError"
OLD_KERNEL = """
import sys, types, nono_py
from pathlib import Path
from pulse_swarm.sandbox.confinement import Confinement
nono_py.detect_abi, nono_py.apply = lambda: types.SimpleNamespace(has_scoping=False), lambda rights: None
Confinement(is_program=False).apply(Path())
exec(sys.argv[1])
"""


def test_a_program_reads_its_input_and_uses_python_its_packages_and_its_own_folder():
    source = """
import sys, tempfile, threading, pathlib, shutil, asyncio, numpy
pathlib.Path("a").touch()
pathlib.Path("b").write_text(input())
shutil.copy2("b", tempfile.mkdtemp())
asyncio.run(asyncio.sleep(0))
threading.stack_size(1 << 27)
found = open("b").read(), numpy.ones(3).sum(), __name__, sorted(os.listdir())[:2]
threading.Thread(target=print, args=found).start()
print("oh", file=sys.stderr)
sys.exit(7)
"""
    result = run_python("import os" + source, "déjà\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, "déjà 3.0 __main__ ['a', 'b']\n", "oh\n")
    assert run_python("import os; print(os.listdir())").stdout == "[]\n"
    assert run_python("1 / 0").stderr.splitlines()[1:] == [
        '  File "<program>", line 1, in <module>',
        "ZeroDivisionError: division by zero",
    ]


@pytest.mark.parametrize(
    "attempt",
    [
        "open(key).read()",
        "os.listdir(key.parent)",
        "os.listdir(home)",
        "os.symlink(key, 'link'); open('link').read()",
        "os.link(key, 'link')",
        "os.listdir('..')",
        "open(key, 'a').write('more')",
        "open(key.with_name('new'), 'w')",
        "os.truncate(key, 0)",
        "os.rename(key, 'mine')",
        "os.unlink(key)",
        "open(os.__file__, 'a')",
        "open(f'/proc/{node}/environ').read()",
        "open(f'/proc/{node}/cmdline').read()",
        "os.kill(node, 0)",
        "os.kill(os.getppid(), 0)",
        "import resource; resource.prlimit(node, resource.RLIMIT_CORE)",
        "import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, node)",
        "os.fork()",
        "import subprocess; subprocess.run(['true'])",
        "os.execv('/bin/true', ['true'])",
        "os.memfd_create('uncounted')",
    ],
)
def test_a_program_is_refused(tmp_path, attempt):
    (key := tmp_path / "node.key").write_text("secret")
    given = f"import os, pathlib; key, home, node = pathlib.Path({str(key)!r}), {str(Path.home())!r}, {os.getpid()}\n"
    result = run_python(given + attempt)
    assert (result.returncode, result.stderr.splitlines()[-1].startswith(REFUSED)) == (1, True), result
    assert (key.read_text(), list(tmp_path.iterdir())) == ("secret", [key])


def test_a_program_changes_no_mode_or_time_outside(tmp_path):
    (key := tmp_path / "node.key").touch(0o600)
    before = key.stat()
    run_python(f"import os; os.chmod({str(key)!r}, 0o777); os.utime({str(key)!r}, (0, 0))")
    assert key.stat() == before


@pytest.mark.parametrize(
    ("family", "kind"),
    [(f, k) for f in (socket.AF_INET, socket.AF_UNIX) for k in (socket.SOCK_STREAM, socket.SOCK_DGRAM)],
)
def test_a_program_reaches_no_socket(tmp_path, family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path / "s"))
        if kind == socket.SOCK_STREAM:
            server.listen()
        for client in (f"socket.socket({family}, {kind})", f"socket.socketpair({family}, {kind})[0]"):
            result = run_python(f"import socket; s = {client}; s.connect({server.getsockname()!r}); s.send(b'x')")
            assert result.stderr.splitlines()[-1].startswith(REFUSED)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


def test_a_program_has_none_of_its_callers_variables_or_files():
    program = "import os; print(dict(os.environ), [n for n in range(3, 4096) if os.path.exists(n)])"
    caller = f"from pulse_swarm.rewards import run_python; print(run_python({program!r}).stdout)"
    seen = subprocess.check_output([sys.executable, "-c", caller], env=os.environ | {"HF_TOKEN": "hush"}, text=True)
    assert ("hush" in seen, "PYTHONHASHSEED" in seen, seen.strip().endswith("} [3]")) == (False, True, True)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("while True: pass", "time"),
        ("import signal, time\nfor n in (1, 2, 14, 15, 24): signal.signal(n, signal.SIG_IGN)\ntime.sleep(99)", "time"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSTOP); import time; time.sleep(99)", "time"),
        ("bytearray(1 << 30)", "memory"),
        (
            "from threading import *\nstack_size(65536)\nfor _ in range(99): Thread(target=Event().wait).start()",
            "processes",
        ),
        ("open('f', 'wb').write(bytes(32 << 20))", "disk"),
        ("for n in range(30): open(str(n), 'wb').write(bytes(1 << 20))", "disk"),
        (
            "import tempfile as t, time\nf = [t.TemporaryFile() for _ in 'abc']\n"
            "for e in f: e.write(bytes(9 << 20))\ntime.sleep(9)",
            "disk",
        ),
        ("import os\nfor _ in range(2500): os.mkdir('d'); os.chdir('d')", "disk"),
        ("while True: print('x' * 9999)", "output"),
    ],
)
def test_a_program_ends_at_its_limits_and_leaves_nothing(source, limit):
    result = run_python(
        f"import os; print(os.getpid(), os.getcwd(), flush=True)\n{source}", timeout=0.3 if limit == "time" else 9
    )
    pid, scratch = result.stdout.split()[:2]
    assert (result.exceeded, result.returncode != 0, len(result.stdout) <= PROGRAM_OUTPUT_BYTES) == (limit, True, True)
    assert (psutil.pid_exists(int(pid)), Path(scratch).exists()) == (False, False)
    assert run_python("print(1)").stdout == "1\n"


def test_programs_on_many_threads_get_their_own_results():
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: run_python("print(int(input()) * 2)", str(n)).stdout, range(64))
    assert list(results) == [f"{2 * n}\n" for n in range(64)]


def test_nothing_outlives_a_caller_that_is_killed(tmp_path):
    caller = 'from pulse_swarm.rewards import run_python; run_python(\'open("on", "w")\\nwhile 1: pass\', timeout=99)'
    with subprocess.Popen([sys.executable, "-c", caller], env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_until(lambda: list(tmp_path.glob("*/*/on")), "the program to start")
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(family) == 3
    wait_until(lambda: not any(map(is_running, family)) and not list(tmp_path.iterdir()), "all of it to go", seconds=10)


@pytest.mark.parametrize("attempt", ["os.kill(os.getppid(), 0)", "os.open('f', os.O_TRUNC)", "os.truncate('f', 0)"])
def test_the_filter_alone_refuses_what_an_older_landlock_allows(tmp_path, attempt):
    (tmp_path / "f").write_text("kept")
    command = [sys.executable, "-c", OLD_KERNEL, f"import os; {attempt}"]
    assert REFUSED in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert (tmp_path / "f").read_text() == "kept"
