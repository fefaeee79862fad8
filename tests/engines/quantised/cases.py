"""The formats and kernels that are tried, and what each must come to. docs/quantised.md has the same table."""

from typing import NamedTuple

NOT_ALLOWED = "EPLB is not supported"  # vLLM's own words, as it builds the layer


class Case(NamedTuple):
    form: str
    kernel: str
    all_to_all: str = ""
    gpu: int = 90  # the compute capability
    refused: str = ""  # words of the refusal
    list_fails: str = ""  # the stage that goes wrong with the engine's own list alone
    shared: int = 0  # fused shared experts
    only: str = ""  # "newest" or "older", if the tested releases differ

    def __str__(self):
        return " ".join(
            filter(None, (self.form, self.kernel, self.all_to_all, f"sm{self.gpu}", "shared" * self.shared))
        )


def _cases(form, kernels, *args, **kwargs):
    return [Case(form, kernel, *args, **kwargs) for kernel in kernels.split()]


_LOW, _HIGH = "deepep_low_latency", "deepep_high_throughput"
_CASES = {
    "vllm": [
        *_cases("bf16", "triton flashinfer_cutlass"),
        Case("bf16", "triton", _LOW),
        *_cases("block FP8", "triton deep_gemm marlin flashinfer_cutlass"),
        *_cases("block FP8", "triton deep_gemm", _LOW),
        Case("block FP8", "deep_gemm", _HIGH),
        Case("block FP8", "deep_gemm", gpu=100),
        Case("block FP8", "flashinfer_trtllm", gpu=100, only="newest"),
        *_cases("per-tensor FP8", "triton marlin"),
        *_cases("static FP8", "triton marlin flashinfer_cutlass"),
        *_cases("per-channel FP8", "triton marlin cutlass"),
        Case("per-channel FP8", "cutlass", _LOW),
        Case("ModelOpt FP8", "triton", refused=NOT_ALLOWED),
        Case("ModelOpt NVFP4", "cutlass", gpu=100, list_fails="move"),
        *_cases(
            "ModelOpt NVFP4", "flashinfer_cutlass flashinfer_trtllm flashinfer_cutedsl deep_gemm_mega_moe", gpu=100
        ),
        Case("ModelOpt NVFP4", "flashinfer_cutedsl", _LOW, 100),
        Case("ModelOpt NVFP4", "marlin"),
        Case("ModelOpt NVFP4", "emulation", refused="w13_input_scale"),
        *_cases("compressed NVFP4", "flashinfer_trtllm flashinfer_cutedsl", gpu=100),
        Case("compressed NVFP4", "flashinfer_cutedsl", _LOW, 100),
        *_cases("compressed NVFP4", "cutlass flashinfer_cutlass marlin", gpu=100, refused=NOT_ALLOWED),
        *_cases("MXFP4", "marlin flashinfer_cutlass"),
        Case("MXFP4", "marlin", _LOW),
        Case("MXFP4", "cutlass", gpu=100, only="newest"),
        *_cases("MXFP4", "deep_gemm deep_gemm_mega_moe flashinfer_cutlass_afp8", gpu=100),
        *_cases("MXFP4", "flashinfer_trtllm flashinfer_trtllm_afp8", gpu=100),
        Case("MXFP4", "triton_unfused", refused="the engine cannot list", only="newest"),
        Case("MXFP4", "triton_unfused", list_fails="move", only="older"),  # in triton_kernels' own tensor class
        Case("experts INT8", "triton"),
        Case("compressed INT8", "triton", refused=NOT_ALLOWED),
        Case("compressed INT4", "triton"),
        *(Case(f"{kind} INT4", "marlin", refused=NOT_ALLOWED) for kind in ("compressed", "AWQ", "GPTQ")),
    ],
    "sglang": [
        *_cases("bf16", "triton flashinfer_cutlass"),
        Case("bf16", "flashinfer_trtllm_routed", gpu=100),
        Case("bf16", "deep_gemm", "deepep"),
        *_cases("block FP8", "triton deep_gemm cutlass"),
        Case("block FP8", "hpc_ops", list_fails="move"),
        Case("block FP8", "hpc_ops", shared=1),
        Case("block FP8", "flashinfer_trtllm", gpu=100),
        *(Case("block FP8", "deep_gemm", "deepep", gpu) for gpu in (90, 100)),
        Case("block FP8", "deep_gemm", "deepep", shared=1),
        Case("block FP8", "deep_gemm", "megamoe"),
        Case("per-tensor FP8", "triton"),
        Case("per-channel FP8", "triton"),
        *_cases("static FP8", "triton hpc_ops", refused="w13_input_scale"),
        Case("ModelOpt FP8", "triton", refused="w13_input_scale"),
        Case("ModelOpt FP8", "flashinfer_cutlass", gpu=100, refused="w13_input_scale", list_fails="start"),
        *_cases("ModelOpt NVFP4", "flashinfer_cutlass flashinfer_trtllm_routed", gpu=100),
        Case("ModelOpt NVFP4", "flashinfer_cutedsl", gpu=100, refused="_cutedsl_scales.1", list_fails="move"),
        Case("ModelOpt NVFP4", "flashinfer_cutedsl", "deepep", 100),
        Case("ModelOpt NVFP4", "deep_gemm", "megamoe", 100),
        Case("ModelOpt NVFP4", "marlin"),
        Case("compressed NVFP4", "flashinfer_cutlass", gpu=100),
        Case("compressed NVFP4", "flashinfer_trtllm", gpu=100, refused="w13_input_scale_quant", list_fails="start"),
        Case("compressed NVFP4", "marlin"),
        Case("MXFP4", "triton", only="newest"),
        *_cases("MXFP4", "marlin flashinfer_mxfp4"),
        *_cases("MXFP4", "deep_gemm flashinfer_mxfp4", gpu=100),
        Case("MXFP4", "deep_gemm", "megamoe", 100),
        Case("MXFP8", "deep_gemm", "megamoe", 100, only="newest"),
        Case("W8A8 INT8", "triton"),
        *_cases("compressed INT4", "marlin triton"),
        *(Case(f"{kind} INT4", "auto") for kind in ("AWQ", "GPTQ")),
        Case("W4A8", "cutlass", refused="w13_input_scale"),
    ],
}


def cases_of(name):
    """`name` is that of an engine's environment, such as vllm or vllm-0.33.0."""
    engine, _, release = name.partition("-")
    return [case for case in _CASES[engine] if case.only in ("", "older" if release else "newest")]
