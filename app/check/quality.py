"""Measures a quantised target's KL divergence and perplexity against its original, for `outrider check`."""

import gc
import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from app.plan.quantization import check_unquantised, is_stored_quantised
from engine.errors import ConfigError
from engine.loader.gguf.model import find_gguf
from engine.loader.tokenizer import load_tokenizer
from engine.logs import logger
from engine.messages import Sampling
from engine.model.spec import CPU_CACHE_TOKENS, Runtime
from engine.native import describe
from engine.native.loading import load_target
from engine.native.target import NativeTarget
from engine.nn.kl_divergence import Divergence, Passage, divergence, predictions
from engine.requests.request import Generation
from proposers.training.generate import OfflineGenerator

_PASSAGE_TOKENS = 512
_BATCH = 16
_HUB_NAME = re.compile(r"(?:https?://(?:huggingface|hf)\.co/)?([\w.-]+/[\w.-]+)/?")


class QualityCheck:
    """Runs the original and then the quantised model. In between, the original's logits are kept on disk."""

    def __init__(self, model: str, original: str | None, runtime: Runtime) -> None:
        check_unquantised(model, runtime.quantization)
        if not (runtime.quantization or is_stored_quantised(model) or original):
            raise ConfigError(f"Model {model!r} is not quantised. Add --quantization int8 or int4.")
        own = load_tokenizer(model)
        spec = describe.describe(model, own)
        self.original = original or (model if runtime.quantization else _stated_original(model))
        if is_stored_quantised(self.original):
            raise ConfigError(f"The original, {self.original!r}, is itself quantised. Name the 16-bit model.")
        self._tokenizer = load_tokenizer(self.original)
        theirs = describe.describe(self.original, self._tokenizer)
        if difference := _difference(own, self._tokenizer):
            raise ConfigError(f"{self.original!r} has another vocabulary than {model!r}: {difference}.")
        if (spec.width, spec.layer_count) != (theirs.width, theirs.layer_count):
            logger.warning("%r is of another size than %r, so it is not its original.", self.original, model)
        vocab_size = min(spec.vocab_size, theirs.vocab_size)
        self._spec, self._original_spec = (replace(each, vocab_size=vocab_size) for each in (spec, theirs))
        self._longest = min(spec.max_model_len, theirs.max_model_len, CPU_CACHE_TOKENS)
        self._runtime = replace(
            runtime, kv_cache_tokens=CPU_CACHE_TOKENS, max_num_seqs=_BATCH, enable_prefix_caching=False
        )

    def on_text(self, text: str, tokens: int) -> Divergence:
        """Scores about `tokens` tokens. As in llama-perplexity, each passage's first half is only context."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        opening = [
            token for token in self._tokenizer("")["input_ids"] if token == self._tokenizer.bos_token_id
        ]
        size = min(_PASSAGE_TOKENS, self._longest) - len(opening)
        parts = [ids[start : start + size] for start in range(0, len(ids), size)]
        passages = [Passage(opening + part, len(part) // 2) for part in parts if len(part) > 1]
        if not passages:
            raise ConfigError("The text is too short to measure anything on.")
        return self.on_passages(passages[: math.ceil(tokens / passages[0].scored)])

    def on_prompts(self, texts: Sequence[str], max_tokens: int) -> Divergence:
        """Scores answers that are sampled from the original, with fixed seeds."""
        if chat := bool(self._tokenizer.chat_template):
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        prompts = self._tokenizer(list(texts), add_special_tokens=not chat, verbose=False)["input_ids"]
        for number, prompt in enumerate(prompts, 1):
            if len(prompt) + max_tokens > self._longest:
                raise ConfigError(
                    f"Prompt {number} has {len(prompt)} tokens, which with --max-tokens {max_tokens} is more "
                    f"than the {self._longest} that fit."
                )
        return self.on_passages([Passage(prompt, 0) for prompt in prompts], max_tokens)

    def on_passages(self, passages: Sequence[Passage], answer_tokens: int = 0) -> Divergence:
        """With `answer_tokens`, the passages are prompts, and the original's answers to them are scored."""
        with tempfile.TemporaryFile() as file:
            logger.info("Running the original, %r.", self.original)
            original, passes = load_target(self._original_spec, replace(self._runtime, quantization=None)), 0
            if answer_tokens:
                passages = _answered(NativeTarget(original, self._runtime), passages, answer_tokens)
            for logits in predictions(original, passages):
                try:
                    np.save(file, logits.numpy())
                except OSError as error:
                    raise ConfigError(f"The original's logits do not fit in TMPDIR: {error}") from None
                passes += 1
            del original
            gc.collect()
            file.seek(0)
            logger.info("Running the quantised model.")
            kept = (torch.from_numpy(np.load(file)) for _ in range(passes))
            return divergence(kept, predictions(load_target(self._spec, self._runtime), passages), passages)


def _answered(target: NativeTarget, prompts: Sequence[Passage], max_tokens: int) -> list[Passage]:
    requests = [
        Generation(str(seed), tuple(prompt.tokens), Sampling(temperature=1.0, seed=seed), max_tokens)
        for seed, prompt in enumerate(prompts)
    ]
    generator = OfflineGenerator(target, len(requests), target.decoder.spec.eos_token_ids)
    try:
        outputs = {each.request.id: each for _, finished in generator.generate(requests) for each in finished}
    except ConfigError as error:
        raise ConfigError(f"The original cannot answer: {error}") from None
    return [Passage(outputs[each.id].tokens, outputs[each.id].answer_length) for each in requests]


def _difference(ours: Any, theirs: Any) -> str | None:
    """Describes the first difference between two vocabularies, ignoring a GGUF file's padding tokens."""
    own, other = ({index: token for token, index in each.get_vocab().items()} for each in (ours, theirs))
    for index in sorted(own.keys() | other.keys()):
        tokens = [each.get(index, f"[PAD{index}]").replace("▁", " ") for each in (other, own)]
        if tokens[0] != tokens[1]:
            return f"token {index} is {other.get(index)!r} and not {own.get(index)!r}"
    return None


def _stated_original(model: str) -> str:
    """Returns the source that a GGUF file names. A fine-tune's `base_model` is not its source."""
    metadata = gguf.metadata if (gguf := find_gguf(model)) else {}
    stated = [metadata.get(f"general.source.{key}") for key in ("huggingface.repository", "repo_url", "url")]
    base, finetune = str(metadata.get("general.base_model.0.repo_url")), metadata.get("general.finetune", "")
    if metadata.get("general.base_model.count") == 1 and str(finetune).lower() in base.lower():
        stated.append(base)
    for each in stated:
        if found := _HUB_NAME.fullmatch(str(each)):
            return found[1]
    raise ConfigError(f"Model {model!r} does not say what it was quantised from. Name that with --original.")
