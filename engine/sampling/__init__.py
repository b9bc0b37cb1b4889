"""Samples with Gumbel noise that the target and drafts share. Read `sampler.py` first."""
