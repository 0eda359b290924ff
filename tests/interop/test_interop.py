"""Another libp2p, in an environment of its own, talks to a running node. `make interop` sets that up."""

import os
import subprocess
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pulse_swarm.store.blobs import CHUNK_BYTES
from support.processes import PATIENCE_SECONDS, Swarm

pytestmark = pytest.mark.interop


def test_pypis_libp2p_fetches_the_model_from_a_node_and_verifies_it(tmp_path, tiny_model):
    config = AutoConfig.from_pretrained(tiny_model, intermediate_size=4096)  # for a blob of several chunks
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "model")
    with Swarm(tmp_path, tmp_path / "model") as swarm:
        swarm.write_run()
        node = swarm.node("rollout-1", swarm.bootstrap().address)
        node.reach(0)
        client = os.environ["INTEROP_PYTHON"], Path(__file__).with_name("fetch_blob.py")
        command = [*client, node.expect("listening")["address"], tmp_path / "fetched"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

        assert (result.returncode, result.stdout.strip()) == (0, node.expect("joined")["run"]), result.stderr
        fetched = (tmp_path / "fetched").read_bytes()
        assert fetched == (node.folder / "model" / "model.safetensors").read_bytes()
        assert len(fetched) > 2 * CHUNK_BYTES
        assert node.events("rejected") == []
