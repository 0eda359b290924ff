"""Our draw in vLLM's model runner V1, the only one with which its CPU build runs a real model at speed.

It calls what the shipped processor calls, and keeps the time that this takes in the file that DRAW_SECONDS_FILE names.
"""

import os
import time
from pathlib import Path

import torch
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from pulse_swarm.inference.vllm.processor import DRAW, keep_only_draws


class KeyedDraw(LogitsProcessor):
    def __init__(self, *_):
        self._requests = {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        process_dict_updates(self._requests, batch_update, lambda given, _, drawn: (*given.extra_args[DRAW], drawn))

    def apply(self, logits):
        if not self._requests:
            return logits
        began = time.perf_counter()
        keys, temperatures, drawn = zip(*(self._requests[row] for row in range(len(logits))), strict=True)
        keep_only_draws(logits, *map(torch.tensor, (temperatures, keys, list(map(len, drawn)))))
        with Path(os.environ["DRAW_SECONDS_FILE"]).open("a") as file:
            print(time.perf_counter() - began, file=file)
        return logits
