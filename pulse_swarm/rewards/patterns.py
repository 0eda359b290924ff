"""The worker that matches `format_pattern`. A stranger's text can make an ordinary pattern backtrack for hours."""

import re

from pulse_swarm.rewards.worker import serve

if __name__ == "__main__":
    serve(lambda pattern, text: re.fullmatch(pattern, text, re.DOTALL) is not None)
