"""How a draft's nodes are sampled."""

from engine.messages import Ask, Budget, Sampling
from proposers.drafting.candidates import DraftRequest
from proposers.drafting.growth import DraftNode
from tests.support.engine import Engine


def test_a_grammar_that_compiles_between_queued_passes_masks_only_nodes_whose_tokens_are_known(tiny):
    grammars, sampling = Engine(tiny("llama")).grammars, Sampling(grammar='start: "abc"')
    grammars.compiled(sampling.grammar).result()
    request = DraftRequest(Ask("a", 0, (1, 2), 2, sampling, Budget(3)), grammars)
    assert request.sampling_row(request.root).mask is not None
    assert request.sampling_row(DraftNode(~0, request.root)).mask is None
