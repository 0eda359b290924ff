"""Makes the archives under `v1` by running the commands of release 0.1.0 (commit 3008c3a) on loopback.

    python tests/formats/make_v1.py CHECKOUT_OF_THE_RELEASE

It is kept to show how those files came about, and as a pattern for the next release's. It writes only the archives that
are missing: users have such files, so those that exist are never made again. Each run's `reported.json` has what the
release itself said of it. Logs are left out, since they name the machine.
"""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import termios
import time
from contextlib import ExitStack, chdir
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

V1 = Path(__file__).resolve().with_name("v1")
PATIENCE_SECONDS = 240
LEFT_OUT = "events*.jsonl", "*.log", "*.out", "tensorboard", "__pycache__", "export*"
# The folders remember these ports. They are below those that the system hands out.
PORTS = {"bootstrap": 29170, "trainer-a": 29171, "trainer-b": 29172, "rollout": 29173}

REWARDS = '''import time


def closeness(completions, answer, trainer_state, **kwargs):
    """The wait leaves time to give orders, and in the end to press Ctrl-C within a round."""
    time.sleep(0.05 if trainer_state.global_step < 123 else 0.3)
    firsts = [next((int(word) for word in text.split() if word.isdigit()), 99) for text in completions]
    return [1 / (1 + abs(first - int(wanted))) for first, wanted in zip(firsts, answer)]
'''
# As a user writes it by hand, so it relies on the release's defaults.
SHORT_RUN_FILE = """model = "model"
data = "digits.csv"
rounds = {rounds}
open = true

[task]
require_stop = false
held_out = 8

[grpo]
learning_rate = 1e-3
max_completion_length = 2

[swarm]
inner_steps = 2
shards = 2
grace_seconds = 4.0
"""


def command(*arguments):
    line = [sys.executable, "-m", "pulse_swarm", *map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE_SECONDS).stdout


class Process:
    """A bootstrap or node, with its state folder in the working directory. `stack` kills it if it is left."""

    def __init__(self, stack, name, module, *flags, **options):
        self.name = name
        place = "--state-dir", name, "--listen", f"/ip4/127.0.0.1/tcp/{PORTS[name]}"
        with Path(f"{name}.out").open("w") as output:
            line = [sys.executable, "-m", module, *place, *flags]
            self.popen = subprocess.Popen(line, stdout=output, stderr=output, start_new_session=True, **options)
        stack.callback(self.signal, signal.SIGKILL)

    @property
    def output(self):
        return Path(f"{self.name}.out").read_text()

    @property
    def invite(self):
        return re.findall(r"--invite (\w+)", self.output)[-1]

    def events(self, kind):
        log = Path(self.name, "events.jsonl")
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            assert self.popen.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return result

    def expect(self, kind, condition=lambda event: True):
        return self.wait_until(lambda: next(filter(condition, self.events(kind)), None))

    def signal(self, number):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, number)

    def finish(self):
        assert self.popen.wait(PATIENCE_SECONDS) == 0, self.output


def start_bootstrap(stack, *flags):
    return Process(stack, "bootstrap", "pulse_bootstrap", "--run", "run.toml", "--dashboard", "127.0.0.1:0", *flags)


def start_node(stack, name, address, *flags, **options):
    role = "--role", name.split("-")[0], "--name", name, "--threads", "1", "--device", "cpu"
    return Process(stack, name, "pulse_node", *role, "--bootstrap", address, *flags, **options)


def start_consenting(stack, *arguments):
    """Starts a node on a terminal, and answers yes to its question. Only such an answer is stored."""
    keyboard, terminal = os.openpty()
    on_terminal = {"stdin": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    node = start_node(stack, *arguments, env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}, **on_terminal)
    node.wait_until(lambda: "Run it?" in node.output)
    os.write(keyboard, b"y\n")
    return node


def interrupt(*processes):
    for process in processes:
        process.signal(signal.SIGINT)
    for process in processes:
        process.finish()


def write_model_and_data():
    """A Llama of 2,352 parameters, which is to name the digit after the second of two."""
    vocabulary = {word: token for token, word in enumerate([*"0123456789", "<end>", "<unknown>"])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", unk_token="<unknown>").save_pretrained("model")
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, bos_token_id=None, eos_token_id=10)
    LlamaForCausalLM(config).bfloat16().save_pretrained("model")
    rows = (f"{a} {b},{(b + 1) % 10}\n" for a, b in product(range(10), repeat=2))
    Path("digits.csv").write_text("".join(["prompt,answer\n", *rows]))


def report(processes, **more):
    """Writes what the release said: each peer's id and last round, and each round's weights hash."""
    peers, hashes = {}, {}
    for process in processes:
        reached = process.events("synced") or process.events("mirrored")
        peers[process.name] = {"peer_id": process.expect("listening")["peer_id"], "round": reached[-1]["round"]}
        hashes |= {event["round"]: event["weights_hash"] for event in reached}
    facts = {"peers": peers, "weights_hashes": [hashes[number] for number in range(len(hashes))], **more}
    Path("reported.json").write_text(json.dumps(facts, indent=1))


def exported_round(*flags):
    printed = command("export", "--state-dir", "bootstrap", "--out", "export" + "".join(flags), *flags)
    return int(re.search(r"Wrote round (\d+)", printed)[1])


def whole_run(stack):
    """Four peers, reward code, every order but `stop`, two snapshots, and Ctrl-C within a round."""
    write_model_and_data()
    Path("rewards.py").write_text(REWARDS)
    command("init", ".", "--model", "model", "--data", "digits.csv", "--reward", "rewards.py:closeness")
    text = Path("run.toml").read_text() + "shards = 2\ngrace_seconds = 4.0\n"  # [swarm] is the last section
    changes = {"eval_every": 3, "learning_rate": 2e-3, "max_completion_length": 2, "inner_steps": 3, "min_trainers": 2}
    for name, value in changes.items():
        text, count = re.subn(rf"(?m)^{name} = \S+", f"{name} = {value}", text)
        assert count == 1, name
    Path("run.toml").write_text(text)

    bootstrap = start_bootstrap(stack, "--report-to", "tensorboard")
    inviting = bootstrap.expect("inviting")
    address = inviting["address"]
    rollout = start_node(stack, "rollout", address)
    second = start_node(stack, "trainer-b", address, "--trust-code", inviting["code_hash"])
    first = start_consenting(stack, "trainer-a", address, "--invite", bootstrap.invite)
    command("admit", second.expect("applying")["peer_id"])
    first.expect("synced", lambda event: event["round"] >= 4)
    command("pause")

    from pulse_swarm.protocol.identity import Identity

    banned = Identity.generate().peer_id
    command("rollback", 3)
    first.expect("fork")
    command("admit", banned)
    invite = re.search(r"--invite (\w+)", command("ban", banned))[1]
    command("resume")
    first.expect("step", lambda event: event["round"] >= 44 and event["step"] == 1)
    interrupt(first, second)
    interrupt(rollout, bootstrap)
    exported = {"latest": exported_round(), "best": exported_round("--best")}
    report([bootstrap, rollout, second, first], invite=invite, banned=banned, exported=exported)


def lone_run(stack, rounds, swarm_settings):
    """One trainer takes a run to its end."""
    write_model_and_data()
    Path("run.toml").write_text(SHORT_RUN_FILE.format(rounds=rounds) + swarm_settings)
    bootstrap = start_bootstrap(stack)
    trainer = start_node(stack, "trainer-a", bootstrap.expect("inviting")["address"])
    trainer.finish()
    interrupt(bootstrap)
    report([bootstrap, trainer])


def patches(_stack):
    """Both codecs, over several dtypes and chunks. Only the library ties tensors, so it writes `tied.patch`."""
    from pulse_swarm import Publisher

    old = {f"layers.{number}.weight": torch.randn(40, 30).bfloat16() for number in range(3)}
    old |= {"half": torch.randn(500).half(), "single": torch.randn(500), "counts": torch.arange(500)}
    old |= {"two chunks": (torch.arange(600_000) % 251 / 64).bfloat16()}
    new = {name: tensor.clone() for name, tensor in old.items()}
    for tensor in new.values():
        tensor.view(-1)[torch.randint(tensor.numel(), (40,))] += 1
    new["layers.0.weight"], new["layers.1.weight"] = old["layers.0.weight"], torch.randn(40, 30).bfloat16()
    save_file(old, "old.safetensors")
    save_file(new, "new.safetensors")
    for codec in ("compact", "fast"):
        command("patch", "make", "old.safetensors", "new.safetensors", "--codec", codec, "--out", f"{codec}.patch")
    publisher = Publisher(old | {"twin": old["half"]})
    Path("tied.patch").write_bytes(publisher.publish(new | {"twin": new["half"]}))
    Path("reported.json").write_text(json.dumps({"old": command("patch", "hash", "old.safetensors").strip()}))


def pack(target):
    """Archives the working directory, with nothing that names this machine."""
    names = [os.fsencode(path) for path in (Path.cwd(), sys.path[0], sys.prefix)]
    paths = sorted(p for p in Path().rglob("*") if not any(fnmatch(part, out) for part in p.parts for out in LEFT_OUT))
    for path in filter(Path.is_file, paths):
        assert not any(name in path.read_bytes() for name in names), path
        assert not re.search(rb"/ip6/|/ip4/(?!127\.0\.0\.1/)", path.read_bytes()), path
    with tarfile.open(target, "x:xz") as archive:
        for path in paths:
            archive.add(path, recursive=False, filter=without_owner)


def without_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


MAKERS = {
    "packed": whole_run,
    "exact": lambda stack: lone_run(stack, 22, 'exchange = "exact"\nlocal_momentum = true\n'),
    "dense": lambda stack: lone_run(stack, 3, 'exchange = "dense"\n'),
    "patches": patches,
}


def main():
    release = Path(sys.argv[1]).resolve()
    sources = [str(release / part) for part in ("", "kernels", "node", "bootstrap")]
    sys.path[:0] = sources
    os.environ |= {"PYTHONPATH": os.pathsep.join(sources), "OMP_NUM_THREADS": "1"}
    V1.mkdir(exist_ok=True)
    for name, make in MAKERS.items():
        if not (out := V1 / f"{name}.tar.xz").exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ExitStack() as stack:
                probe = "import pulse_swarm, pulse_node, pulse_bootstrap as b, pulse_kernels as k; "
                probe += "print(*(m.__file__ for m in (pulse_swarm, pulse_node, b, k)), sep='\\n')"
                found = subprocess.check_output([sys.executable, "-c", probe], text=True).splitlines()
                assert all(Path(file).is_relative_to(release) for file in found), found
                torch.manual_seed(0)
                make(stack)
                pack(out)
            print(f"Wrote {out}", flush=True)


if __name__ == "__main__":
    main()
