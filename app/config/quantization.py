"""The values of the target's `quantization` key, by the backend that each needs."""

NATIVE = ("int8", "int4")
# The methods of the pinned vLLM. A plugin's method goes in `engine_args`.
VLLM = (
    *("auto_awq", "auto_gptq", "awq", "awq_marlin", "compressed-tensors", "deepseek_v4_fp8", "experts_int8"),
    *("fbgemm_fp8", "fp8", "fp8_per_block", "fp8_per_channel", "fp8_per_tensor", "gpt_oss_mxfp4", "gptq"),
    *("gptq_marlin", "humming", "inc", "inkling2", "int8_per_channel_weight_only", "lut_b_moe", "modelopt"),
    *("modelopt_fp4", "modelopt_int8", "modelopt_mixed", "modelopt_mxfp8", "moe_wna16", "mxfp4"),
    *("mxfp4_hadamard32", "mxfp8", "nvfp4_per_token", "nvfp4_weight_only", "online", "quark", "torchao"),
    "w4afp8",
)


def parse_quantization(value: object) -> str | None:
    if value is None or value in ("none", "None"):
        return None
    if value not in (*NATIVE, *VLLM):
        raise ValueError("must be int8, int4, none, or one of vLLM's methods, such as fp8 or awq")
    return str(value)
