"""The Triton kernels compiled ahead of time, which needs no GPU. Run as a script, this prints their PTX as JSON."""

import json
import os
import re
import subprocess
import sys
from itertools import product

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("triton compilation")  # so that only one worker builds the fixture

ARCHITECTURES = (80, 90)


def variants():
    """Yields each kernel with its argument types, for every combination that the GPU backend launches."""
    for bits, compacting in product(("*u8", "*i16", "*i32", "*i64"), (False, True)):
        yield "diff", [bits, bits, "i64", "*i64", "*i64", bits, compacting]
    for bits in ("*u8", "*i16", "*i32", "*i64"):
        yield "apply", [bits, "*i64", bits, bits, "i32"]
    for quantised, visible_only, compacting in product((False, True), repeat=3):
        outputs = ["*i64", "*i64", "*i32" if quantised and compacting else "*fp32"]
        yield "gate", [*["*fp32"] * 3, *["fp32"] * 3, "i32", *outputs, quantised, visible_only, compacting]


def decode_variants():
    for numbers in ("*fp32", "*bf16"):
        yield "draw", [numbers, "i32", "i32", "*i64", "*fp32", "*i64", "*i64", "*i64", "*fp32"]
        yield "paged_attention", [numbers, numbers, "*i64", "i32", "*i64", numbers, "fp32", "fp32", "i32", 3, 96, 128]


def optimizer_variants():
    for bits in ("*i32", "*i16"):
        yield "adam_step", [bits, "*i16", "*i8", "*u8", bits, *["fp32"] * 9, "i32", "i32"]
        yield "accumulate", ["*i16", bits, "fp32", "i32", "i32"]


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from pulse_kernels import gpu_triton
    from pulse_kernels.inference import gpu_triton as decode_triton
    from pulse_kernels.optimizer import gpu_triton as optimizer_triton

    def ptx(name, kinds, architecture, options):
        kernel = (vars(optimizer_triton) | vars(decode_triton) | vars(gpu_triton))[name]
        arguments = dict(zip(kernel.arg_names, kinds, strict=True))
        constants = {argument: kind for argument, kind in arguments.items() if isinstance(kind, int)}
        source = ASTSource(kernel, arguments | dict.fromkeys(constants, "constexpr"), constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert compiled.asm["cubin"]
        return compiled.asm["ptx"]

    built = [[name, sm, ptx(name, kinds, sm, gpu_triton.OPTIONS)] for sm in ARCHITECTURES for name, kinds in variants()]
    inexact = [*decode_variants(), *optimizer_variants()]
    built += [[name, sm, ptx(name, kinds, sm, {})] for sm in ARCHITECTURES for name, kinds in inexact]
    return [*built, ["fused", 80, ptx("gate", dict(variants())["gate"], 80, {})]]


@pytest.fixture(scope="module")
def built(pytestconfig):
    """The PTX of every variant, compiled in a process without Triton's interpreter.

    Triton's cache is kept between runs. Its keys cover the kernels' source and constants, the options and the compiler.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(pytestconfig.cache.mkdir("triton"))}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def float_instructions(ptx):
    return set(re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z]+\.[\w.]*f(?:32|64)[\w.]*)\s", ptx, re.MULTILINE))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kernel", ["diff", "apply", "gate"])
def test_a_kernel_compiles_without_fused_or_approximate_operations(built, kernel, architecture):
    listings = [ptx for name, sm, ptx in built if (name, sm) == (kernel, architecture)]
    assert listings
    for ptx in listings:
        assert f".target sm_{architecture}" in ptx
        used = float_instructions(ptx)
        assert not [name for name in used if re.search(r"^(fma|mad|div|rcp)\.|ftz|approx|f64", name)]
        # Without an explicit rounding mode, the assembler would be free to fuse these after all.
        arithmetic = {name for name in used if name.startswith(("add", "sub", "mul"))}
        assert all(".rn." in name for name in arithmetic)
        assert arithmetic or kernel in ("diff", "apply")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kernel", ["draw", "paged_attention", "adam_step", "accumulate"])
def test_a_decode_or_optimizer_kernel_compiles_without_fp64(built, kernel, architecture):
    listings = [ptx for name, sm, ptx in built if (name, sm) == (kernel, architecture)]
    assert len(listings) == 2
    assert not [name for ptx in listings for name in float_instructions(ptx) if "f64" in name]


def test_the_check_would_see_a_fused_multiply_add(built):
    assert "fma.rn.f32" in float_instructions(next(ptx for name, _, ptx in built if name == "fused"))


if __name__ == "__main__":
    print(json.dumps(compile_all()))
