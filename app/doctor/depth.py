"""Finds the best `num_speculative_tokens` from the acceptance rates by position and the cost of a round."""

from collections.abc import Callable, Sequence

from app.doctor.diagnosis import PAYS_FROM, Finding

DEEPEST = 16
Cost = Callable[[int], float]  # Maps a depth to its round's cost, in rounds without speculation.
_ALIKE = 0.01  # If two depths' speeds are this close, the lower depth is recommended.


def geometric(rate: float, depth: int = DEEPEST) -> list[float]:
    return [rate**position for position in range(1, depth + 1)]


def extended(rates: Sequence[float]) -> list[float]:
    """Extrapolates the acceptance rates by position, at the pace at which the last few fell."""
    known = [1.0, *rates]
    before = sum(known[-3:-1])
    pace = min(0.95, sum(known[-2:] if len(known) > 2 else rates) / before) if before else 0.0
    return [*rates, *(known[-1] * pace**n for n in range(1, DEEPEST + 1 - len(rates)))]


def speedup(rates: Sequence[float], cost: Cost, depth: int) -> float:
    return (1 + sum(rates[:depth])) / cost(depth) if depth else 1.0


def best_depth(rates: Sequence[float], cost: Cost) -> int:
    """Returns 0 if no depth beats plain decoding."""
    speeds = [speedup(rates, cost, depth) for depth in range(len(rates) + 1)]
    return next(depth for depth, speed in enumerate(speeds) if speed >= (1 - _ALIKE) * max(speeds))


def best_speedup(rates: Sequence[float], cost: Cost) -> float:
    return speedup(rates, cost, best_depth(rates, cost))


def depth_finding(
    rates: Sequence[float],
    cost: Cost,
    depth: int,
    least_gain: float,
    share: float = 1.0,
    whose: str = "",
    measured: float | None = None,
) -> Finding | None:
    """Recommends another depth, if any, for requests that take `share` of the time at speedup `measured`."""
    best = best_depth(rates, cost)
    gain = speedup(rates, cost, best) / speedup(rates, cost, depth)
    if best == depth or gain < least_gain:
        return None
    setting = {"num_speculative_tokens": best}
    advice = f"Set num_speculative_tokens to {best}{f' for the requests that have {depth}' * (share < 1)}"
    advice += "." if best else f", which turns speculation off{' for them' * (share < 1)}."
    ran = ""
    if measured and share < 1:
        ran = f" These requests ran at {measured:.2f}x the speed of plain decoding."
    if best > depth:
        if measured and measured * gain < PAYS_FROM:
            return None  # These requests are slow for another reason, which a greater depth would not fix.
        message = (
            f"Depth {depth}{whose} is too small: the last drafted token is accepted in "
            f"{rates[depth - 1]:.0%} of rounds.{ran}"
        )
        return Finding("depth_too_small", message, f"Go deeper. {advice}", setting).with_gain(gain, share)
    last = f" and the last in {rates[depth - 1]:.0%}" if best + 1 < depth else ""
    why = (
        f"{last}, which does not repay drafting and verifying so many. That also lowers the acceptance rate."
        if best
        else ", and at these costs no depth repays its drafting and verifying."
    )
    message = f"Depth {depth}{whose} is too large: token {best + 1} is accepted in "
    message += f"{rates[best]:.0%} of rounds{why}{ran}"
    return Finding("depth_too_large", message, advice, setting).with_gain(gain, share)
