"""Tiny models whose tokenizers differ, and a check of every guess that a draft makes."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.tree import ROOT
from tests.support.models import VOCAB, byte_tokenizer, stock_logits

# Tokens that only the target has, with the ids after the bytes'. A JSON schema forces some of them.
WORDS = ('{"', '":', '",', "na", "me", "name", "ki", "nd", "kind", "le", "gs", "ca", "do", "th")
_HALVES = {"name": ("na", "me"), "kind": ("ki", "nd")}
WORDY_VOCAB = VOCAB + len(WORDS)


def _save_tokenizer(tokenizer, folder):
    (Path(folder) / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def with_words(model, folder):
    """A model of `WORDY_VOCAB` tokens, with a byte-level tokenizer that has `WORDS` too."""
    vocabulary = byte_tokenizer().get_vocab() | {word: VOCAB + i for i, word in enumerate(WORDS)}
    tokenizer = Tokenizer(BPE(vocabulary, [_HALVES.get(word, tuple(word)) for word in WORDS]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    return _save_tokenizer(fast, shutil.copytree(model, folder))


def byte_of_token():
    """For the first 256 tokens of the tiny models."""
    printed = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*printed, *(byte for byte in range(256) if byte not in printed)]


def piece_ids(token):
    """How a model from `with_pieces` spells a token of one from `with_words`."""
    if token >= VOCAB:
        return [2 + byte for byte in WORDS[token - VOCAB].encode()]
    byte = byte_of_token()[token] if token < 256 else None
    return [token - 256 if byte is None else 258 if byte == ord(" ") else 2 + byte]


def with_pieces(model, folder):
    """The same model with a SentencePiece vocabulary: other ids, bytes to fall back on, and no words."""
    names = ["<s>", "[END]", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    rows = {piece_ids(token)[0]: token for token in range(VOCAB)}
    folder = Path(shutil.copytree(model, folder))
    weights = load_file(folder / "model.safetensors")
    for key in weights:
        if key.endswith(("embed_tokens.weight", "lm_head.weight")):
            weights[key] = weights[key][[rows.get(own, 0) for own in range(len(names))]]
    save_file(weights, folder / "model.safetensors")
    changes = {"vocab_size": len(names), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    (folder / "generation_config.json").unlink()
    vocabulary = {name: own for own, name in enumerate(names)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, [], unk_token="<s>", eos_token="[END]")
    return _save_tokenizer(tokenizer, folder)


def run_unchanged(engine, prompts, count, depth, **options):
    """The outputs, which must be the plain ones, with guesses accepted and rejected."""
    outputs = engine.run(prompts, count, depth=depth, **options)
    assert [output.tokens for output in outputs] == engine.tokens(prompts, count, depth=0, **options)
    records = [output.ending.acceptance for output in outputs]
    assert 0 < sum(each.accepted_tokens for each in records) < sum(each.draft_tokens for each in records)
    assert engine.held_blocks == 0
    return outputs


class Audit:
    """Requires each first guess of an engine's draft to be what transformers makes of the whole text.

    A wrong cache never changes an answer, so no other test would notice one.
    """

    def __init__(self, engine, model, spell=lambda token: [token]):
        self.guesses, self.paths = 0, []
        self._engine, self._model, self._spell, self._texts = engine, model, spell, {}
        spellings = {token: spell(token) for token in range(engine.spec.vocab_size)}
        self._shared = {token: own[0] for token, own in spellings.items() if len(own) == 1}
        self.drafter = drafter = engine.proposers[0]
        self._propose, self._expect = drafter.propose, drafter.expect
        drafter.propose, drafter.expect = self.propose, self.expect

    def expect(self, asks, trees):
        self._follow(asks)
        self._expect(asks, trees)

    def propose(self, asks):
        self._follow(asks)
        proposal = self._propose(asks)
        for ask in asks:
            if tree := proposal.trees.get(ask.id):
                self._check(ask, tree)
        return proposal

    def _follow(self, asks):
        for ask in asks:
            self._texts[ask.id] = [*self._texts.get(ask.id, [])[: ask.start], *ask.tokens]

    def _check(self, ask, tree):
        text, matcher = self._texts[ask.id], None
        if ask.sampling.grammar:
            matcher = self._engine.grammars.matcher(ask.sampling.grammar)
            matcher.follow(text[ask.prompt_length :])
        sampling, parent = self.drafter._store.drafts[ask.id].sampling, max(tree.parents)
        spelled = [self._spell(token) for token in text + tree.path(parent)]
        rows = stock_logits(self._model, [own for each in spelled for own in each])
        while True:  # from the last node that has a child up to the root
            path, guess = tree.path(parent), tree.tokens[tree.parents.index(parent)]
            row = rows[sum(map(len, spelled[: len(text) + len(path)])) - 1]
            logits = torch.full((1, self._engine.spec.vocab_size), -1e4)
            logits[0, list(self._shared)] = row[list(self._shared.values())]
            place = SamplingRow(sampling, text, ask.prompt_length, path, matcher and matcher.mask(path))
            tokens, scores = Sampler(logits.device).best(logits, [place], logits.shape[1])
            score = scores[0, tokens[0].tolist().index(guess)]
            assert abs(score - scores[0, 0]) < 1e-3, (ask.id, len(text), path)
            self.guesses += 1
            self.paths.append(path)
            if parent == ROOT:
                return
            parent = tree.parents[parent]
