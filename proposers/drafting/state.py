"""A drafter's state for one request: its tokens, its KV blocks, and its tree of draft tokens."""

import time
from collections.abc import Sequence

from engine.cache.batch import Span, moves_into_place
from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BlockTable
from engine.grammar.matcher import GrammarCompiler
from engine.messages import Ask
from engine.tree import ROOT, Tree
from proposers.drafting.candidates import DraftRequest
from proposers.drafting.growth import STAGED, DraftNode, frontier
from proposers.drafting.staging import Stager

_MOST_FORCED = 16


class DraftState(DraftRequest):
    """One request in a `Drafter`. The root is its last token, and has candidates once prefill is done.

    A head pairs each token with the target's hidden state at the previous position, so it skips the first.
    """

    def __init__(self, ask: Ask, grammars: GrammarCompiler | None, pool: BlockPool, head: bool) -> None:
        super().__init__(ask, grammars)
        skipped = int(head)
        self.tokens = self.text[skipped:]  # the model's input, one token for each KV slot
        # A head's KV depends on the token that it skips, so that token joins the cache salt.
        self.table = BlockTable(f"{self.text[:skipped]}{ask.sampling.cache_salt}")
        self._head = head
        self.stager = Stager(self.text, ask.sampling.stop_token_ids)
        self.verifying: Tree | None = None  # the tree that the target is verifying, for drafting ahead
        self.asked_at = time.monotonic()
        self._pool = pool
        self._slot_nodes: list[DraftNode] = []  # the node in each KV slot past the committed tokens
        self._parents: list[int] = []  # the parent slot of each of those slots

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def held_nodes(self) -> int:
        return len(self._slot_nodes)

    def frontier(self) -> list[DraftNode]:
        """The nodes that are worth expanding in one more pass."""
        return [node for node, _ in frontier(self.root, self.budget, self.sampling.stop_token_ids)]

    def extend(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """Appends committed tokens and keeps the subtree below them. Returns (from, to) KV slots to copy."""
        if not tokens:
            return []
        committed_len, node, known = len(self.tokens), self.root, 0
        for token in () if self._head else tokens:  # A head's draft KV came from predicted hidden states.
            if (child := node.child(token)) is None or not child.is_expanded:
                break
            node, known = child, known + 1
        slots = self._slots_down_to(node)
        self.tokens += self._model_tokens(tokens)
        self.text += tokens
        self._pool.advance(self.table, self.tokens, self.table.computed + len(slots))
        if known < len(tokens):
            self.root, self._slot_nodes, self._parents = DraftNode(tokens[-1]), [], []
        else:
            slots += self._keep_below(node)
        in_place = slots == list(range(len(slots)))
        return [] if in_place else moves_into_place(self.table.blocks, committed_len, slots)

    def _model_tokens(self, tokens: Sequence[int]) -> Sequence[int]:
        """The draft model's input for these target tokens: at least one token for each."""
        return tokens

    def _slots_down_to(self, node: DraftNode) -> list[int]:
        slots, slot = [], node.slot
        while slot != ROOT:
            slots.append(slot)
            slot = self._parents[slot]
        return slots[::-1]

    def _keep_below(self, root: DraftNode) -> list[int]:
        """Makes this node the root. Returns the slots that its descendants had."""
        moved, parents = {root.slot: ROOT}, list[int]()
        for slot, parent in enumerate(self._parents):
            if parent in moved:
                moved[slot] = len(parents)
                parents.append(moved[parent])
        del moved[root.slot]
        self.root, self._slot_nodes, self._parents = root, [self._slot_nodes[slot] for slot in moved], parents
        root.parent, root.slot, root.chance, root.depth = None, ROOT, 1.0, 0
        for slot, node in enumerate(self._slot_nodes):
            node.slot = slot
        return list(moved)

    def forget_tree(self) -> None:
        """Drops every node. The last token is then run again, to give the root its candidates."""
        self.root, self._slot_nodes, self._parents = DraftNode(self.text[-1]), [], []
        self.table.computed = min(self.table.computed, len(self.tokens) - 1)

    def trim(self) -> None:
        self._pool.shrink(self.table, len(self.tokens) + len(self._slot_nodes))

    def prefill_span(self, most: int) -> Span:
        """A prefill chunk of up to `most` tokens. The block table must have room for all of the tokens."""
        start = self.table.computed
        tokens = self.tokens[start : start + most]
        is_last = len(tokens) == self.uncomputed
        return Span(tokens, self.table.blocks, start, len(self.tokens), num_logits=int(is_last))

    def with_forced(self, nodes: Sequence[DraftNode]) -> list[DraftNode]:
        """Each node followed by the tokens that a grammar forces after it, to run in the same pass."""
        matcher, result = None if self._head else self.matcher, []
        for node in nodes:
            result.append(node)
            for token in ((matcher and matcher.forced(node.path())) or [])[:_MOST_FORCED]:
                result.append(DraftNode(token, result[-1]))
        return result

    def node_span(self, nodes: Sequence[DraftNode]) -> Span | None:
        """Gives KV slots to nodes whose parents have slots. Returns their span, or None if out of memory."""
        committed_len, tokens = len(self.tokens), self._model_tokens([node.token for node in nodes])
        start = committed_len + len(self._slot_nodes)
        end = start + len(tokens)
        if end - committed_len > self._pool.most_nodes or not self._pool.grow(self.table, end):
            return None
        # With another vocabulary a node may take several slots, each the child of the one before.
        for node in nodes if len(tokens) == len(nodes) else self._by_slot(nodes):
            parent = node.parent
            assert parent
            self._parents.append(parent.slot if node.slot == ROOT else node.slot)
            node.slot = len(self._slot_nodes)
            self._slot_nodes.append(node)
            if node.rank != STAGED and node.rank not in parent.children:  # A grammar forced this node.
                parent.candidates, parent.confidences, parent.children = [node.token], [1.0], {0: node}
        return Span(tokens, self.table.blocks, start, committed_len, tuple(self._parents), len(tokens))

    def with_staged(
        self, span: Span, nodes: Sequence[DraftNode], least: float, most: int
    ) -> tuple[Span, Sequence[DraftNode]]:
        """Adds staged nodes to this request's next span and its nodes, if there is memory for them."""
        staged = self.stager.stage(nodes, self.budget.depth, least, most)
        if not (staged and (added := self.node_span(staged))):
            return span, nodes
        tokens, num_logits = [*span.tokens, *added.tokens], span.num_logits + added.num_logits
        longer = Span(tokens, added.blocks, span.start, added.committed_len, added.parents, num_logits)
        return longer, [*nodes, *staged]

    def _by_slot(self, nodes: Sequence[DraftNode]) -> list[DraftNode]:
        return [node for node in nodes for _ in self._model_tokens([node.token])]
