"""The syntaxes of tool calls, and which one a chat template uses. Read `tool_format.py` first."""

from app.parsers.tools.models import deepseek, gemma, glm, harmony, hermes, llama, mistral, phi, qwen
from app.parsers.tools.tool_format import EXAMPLE_CALL, ToolFormat

__all__ = ["EXAMPLE_CALL", "PARSERS", "ToolFormat", "recognise"]

# The keys are vLLM's names for `tool_call_parser`. The first format whose patterns match a template wins.
PARSERS: dict[str, tuple[ToolFormat, ...]] = {
    "openai": (harmony.HARMONY,),
    "gemma4": (gemma.GEMMA_4,),
    "deepseek_v3": (deepseek.V3,),
    "deepseek_v31": (deepseek.V3_1,),
    "mistral": (mistral.NAMED, mistral.LISTED),
    "glm45": (glm.GLM_4_5, glm.GLM_4_7),
    "glm47": (glm.GLM_4_7,),
    "qwen3_coder": (qwen.XML,),
    "qwen3_xml": (qwen.XML,),
    "phi4_mini_json": (phi.PHI_4_MINI,),
    "hermes": (hermes.HERMES,),
    "llama3_json": (llama.LLAMA_3,),
    "llama4_json": (llama.LLAMA_3,),
}


def recognise(template: str, parser: str = "auto") -> ToolFormat | None:
    formats = PARSERS.get(parser) or [format for each in PARSERS.values() for format in each]
    return next((f for f in formats if f.is_in(template)), None if parser == "auto" else formats[0])
