"""Words the findings about a fixed `num_speculative_tokens`, for a server and for a log."""

from collections.abc import Sequence

from app.doctor.diagnosis import Finding


def depth_finding(
    rates: Sequence[float], depth: int, best: int, setting: int | str, whose: str = "", is_all: bool = True
) -> Finding:
    """Explains why the depth `best` beats `depth`, and advises `setting`, which may be `auto`."""
    advice = f"Set num_speculative_tokens to {setting}{f' for the requests that have {depth}' * (not is_all)}"
    if setting == "auto":
        advice += ", which finds the best depth for each round."
    else:
        advice += "." if setting else f", which turns speculation off{' for them' * (not is_all)}."
    change = {"num_speculative_tokens": setting}
    if best > depth:
        why = f"the last drafted token is accepted in {rates[depth - 1]:.0%} of rounds."
        return Finding("depth_too_small", f"Depth {depth}{whose} is too small: {why}", advice, change)
    last = f" and the last in {rates[depth - 1]:.0%}" if best + 1 < depth else ""
    why = (
        f"{last}, which does not repay drafting and verifying so many. That also lowers the acceptance rate."
        if best
        else ", and at these costs no depth repays its drafting and verifying."
    )
    message = f"Depth {depth}{whose} is too large: token {best + 1} is accepted in "
    return Finding("depth_too_large", f"{message}{rates[best]:.0%} of rounds{why}", advice, change)
