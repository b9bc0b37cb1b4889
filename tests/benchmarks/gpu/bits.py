"""Whether a token's logits have the same bits however its pass is made up."""

import random
from itertools import pairwise

import torch

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.cuda.batch_layout import BUCKETS
from engine.tree import ROOT

NEW = 4  # the tokens whose logits are compared


def report(decoder, scale):
    length, chance = scale.context + 2, random.Random(0)  # At full size, they straddle two chunks of keys.
    text, start = chance.choices(range(decoder.spec.vocab_size), k=length), length - NEW
    blocks = range(blocks_for(length + NEW))

    def span(first, end):
        return Span(text[first:end], blocks, first, end, (), max(0, end - max(first, start)))

    def chunked(*cuts):
        return torch.cat([decoder.forward([span(*ends)]) for ends in pairwise((0, *cuts, length))])

    def beside_others(own, rows):
        count = rows - len(own.tokens)
        others = Span([1] * count, range(len(blocks), len(blocks) + blocks_for(count)), 0, count)
        return decoder.forward([others, own] if count else [own])

    alone, sizes = chunked(*range(start, length)), [rows + more for rows in BUCKETS for more in (0, 1)]
    sizes = [rows for rows in sizes if NEW <= rows <= scale.long_prompt]
    chain = Span(text[start:], blocks, start, start + 1, range(ROOT, NEW - 2), NEW)
    # The tree's first node is a decoy, so that every later node is one slot past its position.
    tokens, parents = [text[start], 0, *text[start + 1 :]], (ROOT, ROOT, *range(1, NEW - 1))
    tree, real = Span(tokens, blocks, start, start + 1, parents, NEW + 1), [0, *range(2, NEW + 1)]
    cases = {
        f"a prompt in {len(sizes)} batch sizes": {
            rows: beside_others(span(start, length), rows) for rows in sizes
        },
        "a chain": {rows: beside_others(chain, rows) for rows in sizes},
        "a tree's second branch": {rows: beside_others(tree, rows)[real] for rows in sizes[1:]},
        "a prompt, whole and in chunks": {cuts: chunked(*cuts) for cuts in [(), (1,), (5, length // 2 + 1)]},
    }
    print(f"The logits of {NEW} tokens in {decoder.dtype}, beside those that each gets alone:")
    same = True
    for name, results in cases.items():
        differing = [key for key, logits in results.items() if not torch.equal(logits, alone)]
        print(f"  {name}: {f'OTHER BITS at {differing}' if differing else 'the same bits'}")
        same &= not differing
    assert same, "A token's logits depend on its pass."
