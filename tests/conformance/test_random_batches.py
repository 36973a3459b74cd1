"""Random batches give the same bytes as a numpy model."""

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.conformance.pair import KIB, examples
from tests.support.waiting import DEADLINE, IN_LAB

SIZE = 400 * KIB

lengths = st.one_of(st.integers(0, 64), st.integers(0, 5 * KIB), st.integers(0, 300 * KIB))
gaps = st.one_of(st.just(0), st.integers(0, 999))


@st.composite
def batches(draw):
    """Draw pieces as (destination, source, length). Only their sources may overlap."""
    pieces, destination, source = [], 0, 0
    for gap, length, jump in draw(
        st.lists(st.tuples(gaps, lengths, st.none() | st.integers(0, SIZE)), max_size=30)
    ):
        destination += gap
        if destination + length > SIZE:
            break
        source = min(source if jump is None else jump, SIZE - length)
        pieces.append((destination, source, length))
        destination, source = destination + length, source + length
    return draw(st.permutations(pieces)) if draw(st.booleans()) else pieces


def test_random_batches_match_the_model(pair):
    regions = pair.regions(SIZE)

    @settings(
        max_examples=examples(80),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate] if IN_LAB else [Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(batch=batches(), op=st.sampled_from(["read", "write"]), as_arrays=st.booleans())
    def check(batch, op, as_arrays):
        regions.refill_here()
        regions.refill_there()
        pieces = batch if op == "read" else [(here, there, n) for there, here, n in batch]
        if as_arrays:
            columns = ([piece[column] for piece in pieces] for column in range(3))
            regions.submit_many(op, *columns).wait(DEADLINE)
            regions.expect(op, pieces)
        else:
            regions.move(op, pieces)
        regions.verify()

    check()
