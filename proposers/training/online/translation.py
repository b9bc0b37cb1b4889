"""Puts training samples into the tokens of a draft whose tokenizer differs from the target's."""

import numpy as np

from engine.samples import IMPOSSIBLE, TOP_TOKENS, TrainingSample
from proposers.translation.vocabulary import TokenizerPair, Translator


class SampleTranslator:
    """Translates a sample as the drafter translates a request, so that training sees what serving will."""

    def __init__(self, pairing: TokenizerPair) -> None:
        self._translator = Translator(pairing)
        # A token that the draft cannot propose gets an id beyond its vocabulary, which the loss leaves out.
        self._draft_ids = np.full(len(pairing.pieces), pairing.draft_size, np.int32)
        self._draft_ids[list(pairing.shared)] = list(pairing.shared.values())

    def translate(self, sample: TrainingSample) -> TrainingSample:
        """Where one target token becomes several draft tokens, only the first has something to learn."""
        prompt = self._translator.prompt(sample.tokens[: sample.prompt_length])
        pieces = [self._translator.translate(token) for token in sample.tokens[sample.prompt_length :]]
        answer = [token for piece in pieces for token in piece]
        firsts = np.cumsum([0, *map(len, pieces[:-1])])
        tokens = np.zeros((len(answer), TOP_TOKENS), np.int32)
        logprobs = np.full((len(answer), TOP_TOKENS), IMPOSSIBLE, np.float32)
        tokens[firsts], logprobs[firsts] = self._draft_ids[sample.top_tokens], sample.top_logprobs
        return TrainingSample(
            (*prompt, *answer), len(prompt), sample.sampling, tokens.tobytes(), logprobs.tobytes()
        )
