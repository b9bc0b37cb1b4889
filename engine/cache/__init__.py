"""The paged KV cache, prefix caching, and recurrent states. Read `block_pool.py` first."""
