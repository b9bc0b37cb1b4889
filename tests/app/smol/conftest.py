"""SmolLM2-135M under `serve run`, drafting for itself, which forces long accepted runs."""

import pytest

from tests.support.models import SMOL, downloaded
from tests.support.server import Server


@pytest.fixture(scope="package")
def server():
    downloaded(SMOL)
    args = {
        "model": SMOL,
        "served_model_name": "smol",
        "dtype": "float32",
        "max_model_len": 1024,
        "max_num_batched_tokens": 32,
        "speculative_config": [
            {"method": "draft_model", "model": SMOL, "num_speculative_tokens": 4},
            {"method": "ngram", "num_speculative_tokens": 4},
        ],
    }
    with Server(args, command="serve").ready() as server:
        yield server
