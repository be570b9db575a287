"""Compiles the kernels' CUDA text where there is no GPU: `pytest tests/cuda.py`. It needs nvcc.

That proves syntax, types and that nothing outgrows a lane's registers. It runs nothing.
"""

import dataclasses
import re
import subprocess

import mlx.core as mx
import pytest

from treadle.cache.layout import Layout
from treadle.cache.pools import Pools
from treadle.models.kernel_check import _LARGE_PROBE, _PROBES, _probe_pieces
from treadle.models.kernels.dialect import CUDA
from treadle.models.kernels.library import Kernels
from treadle.models.ops.fused import FusedOps
from treadle.models.ops.tables import build_tables, is_long
from treadle.scheduler.diagnosis import PROBES, random_drafter, random_model

TYPES = {
    mx.float32: "float",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    mx.int8: "int8_t",
    mx.int32: "int32_t",
    mx.uint32: "uint32_t",
}
INCLUDES = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n#include <stdint.h>\n"
INCLUDES += "#include <cuda/std/type_traits>\n"
GROUPED = PROBES["attention"] | {"num_attention_heads": 8, "num_key_value_heads": 2}
CONFIGS = [*PROBES.values(), *(GROUPED | {"head_dim": size} for size in (64, 128, 256, 512))]
WIDE = GROUPED | {"hidden_size": 4096, "intermediate_size": 4096}
CONFIGS += WIDE, WIDE | {"quantization": {"bits": 4, "group_size": 64}}


def texts_of(kv_bits):
    """By header, the kernels that the probes launch, with the signatures that MLX gives them."""
    texts = {}

    def record(name, input_names, output_names, *, source, header):
        def launch(inputs, template, output_shapes, output_dtypes, **_):
            read = zip(input_names, inputs, strict=True)
            written = zip(output_names, output_dtypes, strict=True)
            parameters = [f"const {TYPES[array.dtype]}* {key}" for key, array in read]
            parameters += [f"const int* {key}" for key in set(re.findall(r"\w+_shape", source))]
            parameters += [f"{TYPES[dtype]}* {key}" for key, dtype in written]
            body = f"using T = {TYPES[dict(template)['T']]};\n{source}"
            body += "".join(f"#undef {each}\n" for each in re.findall(r"#define (\w+)", source))
            text = f"__global__ void {name}({', '.join(parameters)}) {{\n{body}}}\n"
            texts.setdefault(header, set()).add(text)
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return launch

    kernels = Kernels(dataclasses.replace(CUDA, compiler=record))
    for model in [*map(random_model, CONFIGS), random_drafter()]:
        layout = Layout(model.states, kv_bits)
        pieces, _ = _probe_pieces(layout, model.vocab_size, (*_PROBES, _LARGE_PROBE))
        tokens = mx.array([token for piece in pieces for token in piece.tokens])
        for shares_keys, taken in ((False, 3), (True, 4), (False, len(pieces))):
            rows = sum(len(piece.tokens) for piece in pieces[:taken])
            tables = build_tables(pieces[:taken], layout, rows, shares_keys=shares_keys)
            long = [piece for piece in pieces[:taken] if is_long(piece)]
            ops = FusedOps(kernels, layout, Pools(layout).arrays, tables, long)
            model.hidden(tokens[:rows], ops)
    return texts


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_every_kernel_compiles_without_spilling(tmp_path, kv_bits):
    texts = texts_of(kv_bits)
    assert any("#define CODED" in header for header in texts) == (kv_bits == 8)
    for header, kernels in texts.items():
        (tmp_path / "kernels.cu").write_text(INCLUDES + header + "".join(sorted(kernels)))
        command = ["nvcc", "-std=c++17", "-arch=sm_90", "-cubin", "-Xptxas", "-v", "kernels.cu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        print(done.stderr)
        assert re.findall(r"(\d+) bytes spill stores", done.stderr) == ["0"] * len(kernels)
