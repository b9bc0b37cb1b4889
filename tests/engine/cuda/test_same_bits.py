"""A token's logits are bit for bit the same in any batch, on any branch and in a prompt chunked anywhere.

On a GPU this runs in bfloat16. In the interpreter it checks only our own order of sums.
"""

from itertools import pairwise

import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.cuda.batch_layout import BUCKETS, AttentionMetadata
from engine.cuda.decoder import GraphDecoder, TritonDecoder
from engine.cuda.tiles import ROW_CLASSES
from engine.cuda.weight_format import TritonFormat
from engine.model.kinds import Mlp
from engine.nn.decoder import Decoder
from engine.tree import ROOT
from tests.engine.cuda.small_models import DENSE, DEVICE, DTYPE, LATENT, MIXTURE, ON_A_GPU, model_parts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

TOKENS = [7, 3, 41, 20, 11, 5]
OTHER_BLOCKS = 16
EVERY_SIZE = [rows + more for rows in BUCKETS for more in (0, 1)]
MODELS = {"dense": (DENSE, None), "mixture": (MIXTURE, None), "latent": (LATENT, None)}
MODELS |= {"quantised": (DENSE, "Q4_K"), "FP8": (DENSE, "FP8")}


class Text:
    """Some tokens after `start` cached ones, with the logits that each gets alone."""

    def __init__(self, name, start=253):
        spec, quantization = MODELS[name]
        own = blocks_for(start + 3 * len(TOKENS))
        made = model_parts(spec, OTHER_BLOCKS + own, quantization)
        self.eager, self.padded, self.start = TritonDecoder(*made), GraphDecoder(*made, BUCKETS[-1]), start
        if ON_A_GPU:
            self.padded.capture()
        self.blocks = range(OTHER_BLOCKS, OTHER_BLOCKS + own)[::-1]
        self._cached = [torch.randn_like(stored) for stored in self.eager.cache.paged]
        self.forget()
        self.alone = torch.cat([self.eager.forward([self.span(n, n + 1)]) for n in range(len(TOKENS))])
        assert self.alone.isfinite().all() and len(self.alone.unique(dim=0)) == len(TOKENS)

    def forget(self):
        for stored, cached in zip(self.eager.cache.paged, self._cached, strict=True):
            stored.copy_(cached)

    def span(self, first, end):
        return Span(TOKENS[first:end], self.blocks, self.start + first, self.start + end, (), end - first)

    def tree(self):
        """Returns the tokens as a tree's last branch, with decoys between them, and their rows."""
        tokens, parents, rows = [TOKENS[0]], [], [0]
        for token in TOKENS[1:]:
            tokens += [token + 1, token + 2, token]
            parents += [rows[-1] - 1, len(parents), rows[-1] - 1]
            rows.append(len(parents))
        assert parents[0] == ROOT
        return Span(tokens, self.blocks, self.start, self.start + 1, parents, len(tokens)), rows

    def beside_others(self, decoder, span, rows):
        """The span's logits in a pass of `rows` rows, after another request's prompt."""
        self.forget()
        count, blocks = rows - len(span.tokens), range(OTHER_BLOCKS)
        other = Span([row % 47 for row in range(count)], blocks, 0, count)
        return decoder.forward([other, span] if count else [span])


def assert_same_in_batches(text, padded_sizes, eager_sizes):
    for decoder, sizes in ((text.padded, padded_sizes), (text.eager, eager_sizes)):
        for rows in sizes:
            count = min(rows, len(TOKENS))
            assert torch.equal(text.beside_others(decoder, text.span(0, count), rows), text.alone[:count]), (
                rows
            )


def assert_same_in_trees(text, sizes):
    span, own = text.tree()
    for rows in sizes:
        assert torch.equal(text.beside_others(text.padded, span, rows)[own], text.alone), rows


@pytest.mark.parametrize("name", MODELS if ON_A_GPU else ["dense", "mixture", "latent"])
def test_in_batches_in_trees_and_in_chunks(name):
    text = Text(name)
    assert_same_in_batches(text, *([EVERY_SIZE] * 2 if ON_A_GPU else [(6, 17), (65,)]))
    assert_same_in_trees(text, (16, 64, 65, 513) if ON_A_GPU else (16, 65))
    for cut in range(1, len(TOKENS)) if ON_A_GPU else (2,):
        text.forget()
        chunks = [text.padded.forward([text.span(*ends)]) for ends in pairwise((0, cut, len(TOKENS)))]
        assert torch.equal(torch.cat(chunks), text.alone), cut


@pytest.mark.soak
@pytest.mark.parametrize("name", MODELS)
def test_on_either_side_of_every_bucket(name):
    # The interpreter dequantises slowly, and has one quantised tile for float32.
    text, most = Text(name), 65 if MODELS[name][1] and not ON_A_GPU else BUCKETS[-1] + 1
    assert_same_in_batches(text, [rows for rows in EVERY_SIZE if rows <= most], (3, 17, 65))
    assert_same_in_trees(text, {16, 64, 65, most})


def test_metadata_that_a_kernel_writes_may_have_gaps():
    """A chain is written as a tree, between padding rows and unused tiles, and its table has an offset."""
    text = Text("dense")
    span, layout = text.span(0, 3), text.padded.layout(6, requests=3)
    positions, path = [0, *span.positions(), 0, 0], 2 + len(text.blocks)
    tiles = [[0] * 8, [2, 2, 2, text.start + 1, 1, -1, 1, 3], [1, 1, 2, text.start + 1, 0, -1, 1, 3]]
    fields = (
        positions,
        [-1, *span.slots(), -1, -1],
        [position + 1 for position in positions],
        [0, 0, path, path, 0, 0],
        [field for tile in tiles for field in tile],
        [-7, -7, *text.blocks, 0, 1],
    )
    tokens, wanted, *metadata = (
        torch.tensor(each, dtype=torch.int32, device=DEVICE)
        for each in ([0, *span.tokens, 0, 0], [3, 1, 2], *fields)
    )
    text.forget()
    logits = text.padded.forward_on_device(layout, tokens, AttentionMetadata(*metadata), wanted)
    assert layout.tiles == len(tiles) and torch.equal(logits, text.alone[[2, 0, 1]])


def test_a_whole_prompt_chunked_anywhere():
    length = 1100 if ON_A_GPU else 70
    decoder, tokens = (
        GraphDecoder(*model_parts(DENSE, blocks_for(length)), 512),
        [n % 47 for n in range(length)],
    )

    def logits(*cuts):
        for stored in decoder.cache.paged:
            stored.fill_(torch.nan)
        ends, blocks = pairwise((0, *cuts, length)), range(blocks_for(length))
        return torch.cat(
            [decoder.forward([Span(tokens[a:b], blocks, a, length, (), b - a)]) for a, b in ends]
        )

    whole = logits()
    for cuts in [(1, 34, 67), *([(255, 257, 300), (513,), (700, 1099)] if ON_A_GPU else [])]:
        assert torch.equal(logits(*cuts), whole), cuts


@pytest.mark.parametrize("start", [4093, 32765])
def test_where_the_chunks_of_keys_grow(start):
    text = Text("dense" if ON_A_GPU else "mixture", start)  # A window spares the interpreter most keys.
    assert_same_in_trees(text, (16,))
    assert_same_in_batches(text, (6,), (65,))
    portable = Decoder(text.eager.spec, text.eager.weights, text.eager.cache, text.eager.shard)
    expected = portable.forward([text.span(0, len(TOKENS))])
    assert (text.alone - expected).norm() < (0.05 if ON_A_GPU else 1e-4) * expected.norm()


@pytest.mark.parametrize(("outputs", "gate"), [(72, None), (2064, Mlp(1032))], ids=["split", "gated"])
def test_every_tile_of_sixteen_bits_gives_the_same_sums(outputs, gate):
    dtype, inputs = (DTYPE, 4000) if ON_A_GPU else (torch.float16, 40 if gate else 300)
    weight, bias, x = (
        torch.randn(shape).to(DEVICE, dtype) for shape in ((outputs, inputs), outputs, (260, inputs))
    )
    layer = TritonFormat(DEVICE, dtype).convert(weight / inputs**0.5, bias)
    first, expected = layer.multiply(x[-3:].clone(), torch.float32, gate), layer.in_torch(x[-3:].float())
    if gate:
        expected = torch.nn.functional.silu(expected[:, :1032]) * expected[:, 1032:]
    torch.testing.assert_close(first, expected, atol=2e-3, rtol=1e-3)
    tiles = {
        tile: rows for rows in ROW_CLASSES for tile in layer.tiles(rows)[: 1 if ON_A_GPU or gate else None]
    }
    for tile, rows in tiles.items():
        assert torch.equal(layer.multiply(x[-rows:].clone(), torch.float32, gate, tile)[-3:], first), tile
