"""The tokens that are treated as stop tokens by their names, as llama.cpp also does.

GGUF metadata has room for only three stop tokens, and often leaves out the token that ends a turn.
"""

from collections.abc import Mapping

STOP_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|eot|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
)


def named_stops(added: Mapping[str, int]) -> set[int]:
    """The ids of the stop tokens among a tokenizer's added tokens."""
    names = set(STOP_NAMES)
    if "<|return|>" in added:  # A gpt-oss answer has several messages, and `<|end|>` ends each.
        names.remove("<|end|>")
    if "<eos>" not in added:  # In Gemma, which has `<eos>`, `</s>` is an HTML tag.
        names.add("</s>")
    return {added[name] for name in names if name in added}
