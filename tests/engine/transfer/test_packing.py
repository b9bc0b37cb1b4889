"""The packed layout, which tests/vllm/test_trl.py also compares with that of vLLM, and the id of NCCL."""

import ctypes
import pickle

import pytest
import torch.distributed as dist

from engine.transfer.nccl import unique_id_in
from engine.transfer.packing import Piece, chunks


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def test_tensors_are_aligned_and_cut_at_the_end_of_a_chunk():
    first, second = [Piece(0, 0, 0, 6), Piece(2, 0, 16, 32)], [Piece(2, 32, 0, 8), Piece(3, 0, 16, 2)]
    assert list(chunks([6, 0, 40, 2], 50)) == [first, second]
    assert list(chunks([6, 0, 40], None)) == [[Piece(0, 0, 0, 6)], [Piece(2, 0, 0, 40)]]


def test_nccls_id_is_read_from_the_trainers_pickle():
    store = dist.HashStore()
    store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(bytes(range(128)))))
    assert unique_id_in(store) == bytes(range(128))
    store.set("broadcast_from/0/0", pickle.dumps("something else"))
    with pytest.raises(RuntimeError, match="no NCCL id"):
        unique_id_in(store)
