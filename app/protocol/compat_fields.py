"""Lists the request fields of other servers that this server refuses, ignores or takes under another name."""

from typing import Any

# These fields would change the output, so they are refused unless they have one of the listed neutral values.
# A route whose body declares one of them accepts it.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "watermarking": (False,),
    "lora_request": (),
    "prompt_embeds": (),
    "chat_template": (),
    "documents": ([],),
    "functions": ([],),
    "function_call": ("none",),
    "audio": (),
    "modalities": (["text"],),
    "typical_p": (1,),
    "echo": (False,),
    "tools": ([],),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    # SGLang's
    "lora_path": ("",),
    "stop_regex": ("", []),
    "custom_logit_processor": ("",),
    "session_params": ({},),
    # llama-server's
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (-1, 0),
    "tfs_z": (1,),
    "adaptive_target": (-1,),
    "samplers": ([],),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "n_probs": (0,),
    "n_cmpl": (1,),
    "post_sampling_probs": (False,),
    "t_max_predict_ms": (-1, 0),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
}

# These fields are ignored. They concern a provider's accounts, storage and caching, or ask for the default.
NO_EFFECT = frozenset(
    {
        *("user", "safety_identifier", "metadata", "client_metadata", "service_tier", "store"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
        *("cache_prompt", "context_management", "truncation", "spaces_between_special_tokens"),
    }
)

# These are other servers' names for our fields. The first two are SGLang's, and the third is llama-server's.
ALIASES = {
    "no_stop_trim": "include_stop_str_in_output",
    "min_new_tokens": "min_tokens",
    "thinking_budget_tokens": "thinking_token_budget",
}
