"""Fits an MTP head to a target, from the target's own answers."""
