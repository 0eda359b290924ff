"""Makes vLLM's CPU build take a GPU's code paths, in a process that has this folder on its path and will run vLLM.

Model runner V2 runs with its Triton kernels in the interpreter, which stands in for the CPU backend that PyPI lacks.
And linear layers keep their plain weights, as on a GPU, where the CPU build would pack them.
"""

import os
import sys
from types import SimpleNamespace

if any(word.endswith((".vllm.server", "library_user.py")) for word in sys.orig_argv):
    os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)
    import vllm.triton_utils

    del backends["cpu"]
    import vllm._custom_ops
    import vllm.model_executor.layers.utils

    vllm._custom_ops._supports_onednn = False
    vllm.model_executor.layers.utils.check_cpu_sgl_kernel = lambda *_: False
