"""Builds the token masks for a request's tree, from its grammar, token filter and thinking budget."""

from engine.errors import RequestError
from engine.requests.request import Request
from engine.requests.thinking_budget import UNLIMITED
from engine.requests.token_filter import only
from engine.tree import ROOT, Tree


def unmasked_tokens(request: Request) -> int:
    """Returns how many more tokens the target may sample for a request without a mask from the router."""
    if request.matcher or request.token_filter:
        return 0
    if not request.thinking:
        return UNLIMITED
    request.thinking.follow(request.tokens, request.prompt_length)
    return request.thinking.free_tokens


def masks_for(request: Request, tree: Tree, vocab_size: int) -> list[bytes]:
    """A mask for the last committed token and for each node, or none if no pick is constrained.

    Raises RequestError if the request's grammar cannot be followed.
    """
    if unmasked_tokens(request) > len(tree):
        return []
    paths = [tree.path(node) for node in range(ROOT, len(tree))]
    if matcher := request.current_matcher():
        first, *rest = map(matcher.mask, paths)
        if first is None or matcher.error:
            raise RequestError(f"The schema or pattern cannot be followed: {matcher.error}")
        masks = [first, *(mask or first for mask in rest)]  # Any mask will do after the answer's end.
    elif token_filter := request.token_filter:
        masks = [token_filter.mask(request.tokens, request.prompt_length, path) for path in paths]
    else:
        masks = [b"\xff" * -(-vocab_size // 8)] * len(paths)
    if thinking := request.thinking:
        thinking.follow(request.tokens, request.prompt_length)
        if thinking.free_tokens <= len(tree):
            forced = map(thinking.forced, paths)
            return [mask if token is None else only(token) for mask, token in zip(masks, forced, strict=True)]
    return masks
