import multiprocessing
import threading

import pytest
import torch

from workbench.cases.layouts import same_bits
from workbench.workers import serialization

X = torch.arange(24.0).view(2, 3, 4)


@pytest.mark.parametrize(
    "tensor",
    [
        X.permute(2, 0, 1),
        X[:, 1:, ::2],
        X[0, 0].expand(5, 4),
        X[:0],
        X[1, 2, 3],
        X > 5,
        X.to(torch.float8_e4m3fn),
        torch._neg_view(X),
        torch.complex(X, X).conj(),
        torch._efficientzerotensor(3),
        torch.arange(3_000_000),  # More than a socket holds.
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.stride())}",
)
def test_a_tensor_arrives_with_its_values(tensor):
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(target=serialization.send, args=(ours, [tensor, tensor]), daemon=True).start()
    first, second = serialization.receive(theirs)
    assert first is second and first.shape == tensor.shape
    assert same_bits(first, torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor))


def test_a_message_that_is_cut_short_is_an_end_of_file():
    ours, theirs = multiprocessing.Pipe()
    ours.send_bytes(b"part")
    ours.close()
    with pytest.raises(EOFError):
        serialization.receive(theirs)
