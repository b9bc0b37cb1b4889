"""Tokens that end an answer whatever a file says of them.

A file has room for three stop tokens, and often leaves out the end of a turn. llama.cpp goes by names too.
"""

from collections.abc import Mapping

STOP_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|eot|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
)


def named_stops(added: Mapping[str, int]) -> set[int]:
    """Among a tokenizer's added tokens."""
    names = set(STOP_NAMES)
    if "<|return|>" in added:  # In gpt-oss's format an answer has several messages, and this ends each.
        names.remove("<|end|>")
    if "<eos>" not in added:  # To Gemma, this is a tag of HTML.
        names.add("</s>")
    return {added[name] for name in names if name in added}
