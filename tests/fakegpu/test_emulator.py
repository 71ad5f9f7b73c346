"""The emulator's memory checks, races, divergent programs and reductions."""

import pytest
import torch

from emulation import launch as launch

COPY = """
at = tl.program_id(0) * 8 + tl.arange(0, 8)
tl.store(Out + at + write_at, tl.load(X + at + read_at, at < count), at < count)
"""


def integers(*shape):
    """As floats. Their sums are exact in any order."""
    return torch.randint(-50, 50, shape, generator=torch.Generator().manual_seed(0)).float()


def stored(outcome):
    assert not outcome.fault, outcome.message
    return outcome.tensors["Out"].tolist()


def copying(launch, x, read_at=0, write_at=0):
    return launch(
        COPY, (3,), X=x, Out=torch.zeros(20), count=20, read_at=read_at, write_at=write_at
    )


def test_masked_lanes_touch_no_memory(launch):
    outcome = copying(launch, x := integers(20))
    assert (stored(outcome), outcome.programs, outcome.notes) == (x.tolist(), 3, [])


@pytest.mark.parametrize(
    ("offsets", "words", "program"),
    [
        ({"read_at": 1}, "load of X[20]", 2),
        ({"read_at": -1}, "load of X[-1]", 0),
        ({"write_at": 5}, "store of Out[20]", 1),
    ],
)
def test_one_element_out_of_bounds_is_a_fault(launch, offsets, words, program):
    outcome = copying(launch, integers(20), **offsets)
    assert (outcome.fault, outcome.program) == ("out_of_bounds", (program, 0, 0))
    assert words in outcome.message and "kernel.py, line 7" in outcome.message


@pytest.mark.parametrize(
    ("view", "words"), [(slice(19), "load of X[19]"), (slice(None, None, 2), "load of X[1]")]
)
def test_the_bounds_are_the_views_and_not_its_storages(launch, view, words):
    assert f"{words} is out of bounds" in copying(launch, integers(40)[view]).message


def test_a_wide_load_must_be_aligned(launch):
    body = "tl.store(Out, tl.load((X + at).to(tl.pointer_type(tl.int32))))"
    arguments = {"X": torch.ones(8, dtype=torch.int8), "Out": torch.zeros(1, dtype=torch.int32)}
    assert stored(launch(body, **arguments, at=4)) == [0x01010101]
    assert launch(body, **arguments, at=2).fault == "misaligned"


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("tl.store(Out + at, x)", "what is stored to Out[3]"),
        ("tl.store(Out, tl.sum(x))", "what is stored to Out[0]"),
        ("tl.store(Out + x, 1)", "the address of a store"),
        ("tl.store(Out + at, 1, x > 0)", "the mask of a store"),
        ("if tl.max(x) > 0: tl.store(Out, 1)", "a branch or loop"),
    ],
)
def test_a_masked_lane_with_no_other_is_undefined(launch, use, words):
    body = f"at = tl.arange(0, 4)\nx = tl.load(X + at, at < 3)\n{use}"
    outcome = launch(body, X=torch.arange(3), Out=torch.zeros(4))
    assert outcome.fault == "undefined" and f"{words} depends on lanes of X" in outcome.message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("tl.store(Out + pid // 2, pid)", "writes another value"),
        ("tl.store(Out + pid, 1)\ntl.load(Out + (pid + 1) % 4)", "reads Out[1], which program"),
        ("tl.store(Out + pid, tl.load(Out + (pid + 1) % 4) + 1)", "which program"),
    ],
)
def test_programs_that_share_an_element_race(launch, body, words):
    outcome = launch(f"pid = tl.program_id(0)\n{body}", (4,), Out=torch.zeros(4))
    assert outcome.fault == "race" and words in outcome.message


def test_working_in_place_is_no_race_and_happens_once(launch):
    body = "pid = tl.program_id(0)\ntl.store(Out + pid, tl.load(Out + pid) + 1)"
    assert stored(launch(body, (4,), Out=torch.arange(4))) == [1, 2, 3, 4]


def test_one_value_from_several_programs_is_only_noted(launch):
    outcome = launch("tl.store(Out, 7)", (4,), Out=torch.zeros(1))
    assert stored(outcome) == [7] and "write the same value" in outcome.notes[0]


def test_atomics_give_each_lane_a_turn(launch):
    body = """
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(Out + at, tl.atomic_add(Count + at * 0, 1))
    """
    outcome = launch(body, (3,), Count=torch.zeros(1).int(), Out=torch.zeros(12).int())
    assert sorted(stored(outcome)) == list(range(12)) and outcome.tensors["Count"] == 12


def test_programs_that_diverge_each_take_their_own_path_once(launch):
    body = """
    pid = tl.program_id(0) + 3 * tl.program_id(1)
    tl.atomic_add(Out + pid, 100)  # Before they part, so it must be undone.
    if pid == 4:
        return
    left = pid + 1
    while left != 1:
        left = left // 2 if left % 2 == 0 else 3 * left + 1
        tl.atomic_add(Out + pid, 1)
    """
    collatz_steps = [0, 1, 7, 2, 0, 8]
    outcome = launch(body, (3, 2), Out=torch.zeros(6).int())
    assert stored(outcome) == [100 + steps for steps in collatz_steps]


def test_a_fault_in_one_branch_names_its_program(launch):
    body = "if tl.program_id(0) + tl.program_id(1) == 3: tl.store(Out + 1, 0)"
    outcome = launch(body, (3, 2), Out=torch.zeros(1))
    assert (outcome.fault, outcome.program) == ("out_of_bounds", (2, 1, 0))


def test_more_programs_than_run_together_all_run(launch):
    body = "tl.store(Out + tl.program_id(0), tl.program_id(0))"
    assert stored(launch(body, (70_000,), Out=torch.zeros(70_000).int())) == list(range(70_000))


@pytest.mark.parametrize(
    ("expression", "in_torch"),
    [
        ("tl.sum(x, 0, keep_dims=True)", lambda x: x.sum(1, keepdim=True)),
        ("tl.max(x, 1, keep_dims=True)", lambda x: x.amax(2, keepdim=True)),
        ("tl.argmin(x % 3, 1, keep_dims=True)", lambda x: x.fmod(3).argmin(2, keepdim=True)),
        ("tl.cumsum(x, 0)", lambda x: x.cumsum(1)),
        ("tl.cumsum(x, 1, reverse=True)", lambda x: x.flip(2).cumsum(2).flip(2)),
    ],
)
def test_a_reduction_or_scan_keeps_to_its_axis_and_its_program(launch, expression, in_torch):
    body = f"""
    at = tl.program_id(0) * 32 + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)
    x = tl.load(X + at)
    tl.store(Out + at, {expression})
    """
    x = integers(3, 4, 8)
    outcome = launch(body, (3,), X=x, Out=torch.zeros_like(x))
    assert stored(outcome) == in_torch(x).expand_as(x).tolist()


def test_a_pointer_to_no_argument_is_not_emulated(launch):
    outcome = launch("tl.load(address.to(tl.pointer_type(tl.int32)))", address=2**40)
    assert outcome.fault == "not emulated" and "no tensor passed in" in outcome.message
