"""The factor by which YaRN scales queries and keys, which configs state in two ways."""

import math
from typing import Any


def usual_scale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def stated_scale(rope: dict[str, Any]) -> dict[str, float]:
    """Converts a config's `attn_factor` to transformers' `attention_factor`, or returns {} if there is none.

    `attention_factor` is the whole scale. `attn_factor`, from YaRN's own code, multiplies the usual scale,
    and transformers and vLLM both ignore it. DeepSeek-R1-0528-Qwen3-8B uses it to make the scale 1.
    """
    if rope.get("rope_type") != "yarn" or rope.get("attention_factor") is not None:
        return {}
    if not (rope.get("attn_factor") and rope.get("factor")) or rope.get("mscale_all_dim"):
        return {}
    return {"attention_factor": rope["attn_factor"] * usual_scale(rope["factor"])}
