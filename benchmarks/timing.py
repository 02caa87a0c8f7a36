"""Timing rivals fairly on a machine that has other things to do."""

import time

SETTLE = 0.25  # seconds, for the threads of the side that ran last to stop spinning
_BATCH = 2e-4  # seconds; a shorter call is timed several at a time
_TURN = 0.02  # seconds that a rival runs for, if three calls do not take longer


def best_times(calls, rounds):
    """Each call's shortest time, in seconds. They take turns, so a busy spell hits all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.01)  # the threads of the rival before may still be spinning
            best[name] = min(best[name], *_turn(call))
    return best


def _turn(call):
    times, repeats, end = [], 1, time.perf_counter() + _TURN
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - start) / repeats)
        repeats = max(1, int(_BATCH / times[-1]))
    return times


def markdown_table(header, rows):
    """The first column is aligned left and the others right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
