"""Sampling with vLLM, and patching its live weights. See docs/vllm.md.

    node's process              vLLM's process
    `engine` ---- a pipe ---->  `server` -> vLLM -> `processor` draws each token
                                `replica` -> vLLM -> `worker` patches the weights

The pipe carries pickles. Only these two processes hold its ends, and no peer's bytes are ever unpickled.

vLLM imports `processor` and `worker` by name while it starts. Its CPU build crashes if Numba was imported before its
own kernels, so the modules of vLLM's process import ours only when they first need them.
"""
