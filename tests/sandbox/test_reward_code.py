"""A run's own code in the sandbox, tried on this test's own files, processes and loopback servers."""

import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess
from pulse_swarm.errors import SandboxError

CODE = """
import os, pathlib, socket, subprocess, sys
from pulse_swarm.rewards import run_python

def tried(completions, **_):
    exec(completions[0], globals())
    return [1]
"""
# The kernel's answer where Landlock is off, for the command and all that it starts.
WITHOUT_LANDLOCK = """
import errno, os, sys, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.EOPNOTSUPP), "landlock_create_ruleset")
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""
CLIENTS = {
    "urllib": "import urllib.request; assert urllib.request.urlopen(url, timeout=9).read() == b'ok'",
    "requests": "import requests; assert requests.get(url).text == 'ok'",
    "httpx": "import asyncio, httpx; assert asyncio.run(httpx.AsyncClient().get(url)).text == 'ok'",
    "aiohttp": "import asyncio, aiohttp\nasync def get():\n    async with aiohttp.request('GET', url) as reply:\n"
    "        return await reply.text()\nassert asyncio.run(get()) == 'ok'",
}


@contextmanager
def confined(folder, **settings):
    """Yields a function that runs statements as reward code."""
    (code := folder / "code").mkdir()
    (code / "r.py").write_text(CODE)
    (code / "words.txt").write_text("own")
    (folder / "node.key").write_text("secret")
    task = TaskSettings(reward_funcs="r.py:tried", **settings)
    with closing(RewardProcess(task, code, folder / "rewards.log", variables=["JUDGE_KEY"])) as process:
        yield lambda source: process.compute({"prompts": [""], "completions": [source]}, {})


@contextmanager
def judge():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked += 1
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_it_has_its_files_its_packages_and_a_scratch_folder_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "given")
    with confined(tmp_path) as run:
        run("assert open('words.txt').read() == 'own'; open('words.txt', 'w').write('changed'); import numpy, yaml")
        run("assert subprocess.check_output([sys.executable, '-c', 'import pulse_swarm; print(1)']) == b'1\\n'")
        run("child = subprocess.Popen(['sleep', '0.1']); child.wait()")
        run("from pulse_swarm.rewards import math_answer; assert math_answer(['$x+x$'], ['2x']) == [1]")
        run("assert os.environ['JUDGE_KEY'] and 'given' not in run_python('import os; print(os.environ)').stdout")
        run("assert 'PermissionError' in run_python(f'open({os.path.abspath(\"words.txt\")!r})').stderr")
        for attempt in (
            f"open({str(tmp_path / 'node.key')!r})",
            f"open({str(tmp_path / 'code' / 'r.py')!r}, 'a')",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"os.listdir({str(Path.home())!r})",
            f"open({str(Path(__file__).parents[2] / 'pyproject.toml')!r})",  # beside an editable install, as runs/ is
            f"open('/proc/{os.getpid()}/environ')",
            "os.kill(os.getppid(), 0)",
            "socket.socket(type=socket.SOCK_DGRAM)",
            "socket.socket(socket.AF_UNIX)",
            "socket.socket().listen()",
        ):
            with pytest.raises(RewardError, match=r"PermissionError.*The sandbox lets it"):
                run(attempt)
    assert (tmp_path / "code" / "words.txt").read_text() == "own"


def test_it_reaches_the_declared_host_and_port_alone(tmp_path):
    with judge() as allowed, judge() as other:
        port = other.server_port
        with confined(tmp_path, allowed_hosts=[f"localhost:{allowed.server_port}"]) as run:
            for client in CLIENTS.values():
                run(f"url = 'http://localhost:{allowed.server_port}/'\n{client}")
                for url in (f"http://localhost:{port}/", f"http://127.0.0.2:{allowed.server_port}/"):
                    with pytest.raises(RewardError, match="allowed_hosts"):
                        run(f"url = {url!r}\n{client}")
            for attempt in (
                f"import _socket; _socket.socket().connect(('127.0.0.1', {port}))",
                f"socket.socket().sendto(b'GET / HTTP/1.0\\n\\n', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))",
                f"socket.socket().sendmsg([b'GET / HTTP/1.0\\n\\n'], [], socket.MSG_FASTOPEN, ('127.0.0.1', {port}))",
            ):
                with pytest.raises(RewardError, match="PermissionError"):
                    run(attempt)
            program = f"import socket; socket.create_connection(('127.0.0.1', {allowed.server_port}))"
            run(f"assert 'PermissionError' in run_python({program!r}).stderr")
        assert (allowed.asked, other.asked) == (len(CLIENTS), 0)


def test_without_a_declaration_it_has_no_network(tmp_path):
    with judge() as server, confined(tmp_path) as run, pytest.raises(RewardError, match="allowed_hosts"):
        run(f"url = 'http://127.0.0.1:{server.server_port}/'\n{CLIENTS['urllib']}")
    assert server.asked == 0


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("for n in 'ab': open(n, 'w').truncate(600 << 20)", "disk"),
        (
            "from threading import *\nfor _ in range(600 + 8 * os.cpu_count()): Thread(target=Event().wait).start()",
            "processes",
        ),
    ],
)
def test_it_is_ended_at_its_limits_and_started_afresh(tmp_path, source, limit):
    with confined(tmp_path) as run:
        with pytest.raises(RewardError, match="a limit of the sandbox"):
            run(f"{source}\nimport time; time.sleep(60)")
        run("assert sorted(os.listdir()) == ['r.py', 'words.txt']")
    assert f"over its limit on {limit}" in (tmp_path / "rewards.log").read_text()


def test_a_state_folder_that_it_could_read_is_refused(tmp_path, monkeypatch):
    (state := tmp_path / "project" / "state").mkdir(parents=True)
    (state.parent / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with confined(state) as run, pytest.raises(SandboxError, match="Move the state folder"):
        run("pass")


@pytest.mark.parametrize("reward", ["r.py:tried", "code_tests", "exact_match"])
def test_without_landlock_only_text_rewards_run(tmp_path, reward):
    (tmp_path / "r.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{CODE}")
    script = f"""
from pathlib import Path
from pulse_swarm.envs.reward_workers.process import RewardProcess, TaskSettings
RewardProcess(TaskSettings(reward_funcs={reward!r}), Path()).start()
"""
    command = [sys.executable, "-c", WITHOUT_LANDLOCK, sys.executable, "-c", script]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert ("has no Landlock" in said and "wsl --update" in said) if reward != "exact_match" else not said
    assert not (tmp_path / "ran").exists()


def test_the_self_test_finds_a_sandbox_that_does_not_hold(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import nono_py; nono_py.apply = lambda rights: None")
    script = "from pulse_swarm.rewards import run_python; run_python('1')"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    said = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True).stderr
    assert "since its self-test could read a file outside it. Built-in" in said


def test_its_log_is_kept_short(tmp_path):
    with confined(tmp_path) as run:
        run("print('x' * (17 << 20))")
        run("print('later')")
    assert (tmp_path / "rewards.log").read_text() == "later\n"
