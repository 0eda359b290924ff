"""Finds the lengths at which a model's rotary frequencies change.

LongRoPE has one set of frequencies for sequences up to its original context, and another for longer ones. transformers
picks a set for each forward pass, by its longest row, so rows on either side of the switch must never share a pass.
A token's log-prob is what the model gives for the tokens before it, read alone. As in `generate`, a sequence that
crosses the switch is therefore read again from its start, and its earlier tokens keep their log-probs.

Dynamic NTK scaling begins only beyond the model's context, where `problem_with_tokens` refuses a sequence.
"""

import sys

from transformers import PreTrainedConfig


class RopeSwitches:
    def __init__(self, config: PreTrainedConfig) -> None:
        parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
        self._lengths: set[int] = {
            rope["original_max_position_embeddings"]
            for rope in (parameters, *parameters.values())  # some models have a set for each type of layer
            if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
        }

    def limit(self, length: int) -> int:
        """The longest sequence that has the same frequencies as one of this length."""
        return min((switch for switch in self._lengths if length <= switch), default=sys.maxsize)
