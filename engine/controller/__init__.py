"""Decides how much to speculate in each round, without torch. Read `controller.py` first.

These words are used throughout:

- A *round* is one engine step. The proposers draft, and the target verifies their trees in one forward pass.
- A *plain round* has no drafts, and gives each request one token.
- A *row* is one token of a forward pass. A decoding request has one row, and one more for each node.
- A *node* is one draft token in a tree. Its *chance* is the probability that the target accepts it.
- A *price* is a time, expressed as the tokens that the server usually emits in that time.
- A proposer's *rate* is the acceptance rate of its top guess. Its *trust* is the number of right guesses per
  unit of the confidence that it claimed, and so turns a confidence into a chance.
- A *budget* tells a proposer the prices for one request: of each further node, and of one more *draft pass*,
  which is a forward pass of the proposer's own model.
- A request's *kind* is its adapter and its band of context lengths.
- A *lookup* is a proposer without a model, such as `ngram`. It runs in the router.
- A *probe* asks for one token from a proposer that is not being called, to see whether it has become useful.
- A *resident* draft stays on the device between rounds. Its tree has a fixed shape, and no confidences.
"""
