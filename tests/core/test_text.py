"""The text that reports share: tables and shortened lists."""

from opkit.core.text import aligned, first_lines, listed


def test_a_long_cell_moves_only_its_own_row():
    rows = [("node", "n"), ("a", "10"), ("a long name", "7")]
    assert aligned(rows, widest=5, right={1}) == ["node    n", "a      10", "a long name   7"]
    assert aligned([]) == []


def test_a_shortened_list_counts_what_it_leaves_out():
    assert [listed("abc", most) for most in (2, 3, None)] == ["a, b and 1 more", *["a, b, c"] * 2]
    assert first_lines(["a", "b", "c"], 1) == ["a", "... and 2 more"]
    assert first_lines(["a", "b"], 2) == ["a", "b"]
