"""Timing rivals fairly on a machine that has other things to do."""

import time


def best_times(calls, rounds):
    """Each call's shortest time, in seconds. They take turns, so a busy spell hits all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            # A rival's threads may still be spinning, and these may be asleep: let both settle.
            time.sleep(0.01)
            for _ in range(3):
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def markdown_table(header, rows):
    """The first column is aligned left and the others right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
