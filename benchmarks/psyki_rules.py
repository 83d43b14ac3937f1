"""The poker and splice rules in PSyKI's style, where every head lists every feature."""

from itertools import combinations

POKER = [f"{kind}{card}" for card in range(1, 6) for kind in "SR"]
HANDS = """
    nothing pair two_pairs three straight flush full_house four straight_flush royal_flush
""".split()
SPOTS = [f"X_{n}" for n in range(30, 0, -1)] + [f"X{n}" for n in range(1, 31)]
SPLICE = [spot + base for spot in SPOTS for base in "acgt"]


def _written(features: list[str], clauses: list[tuple[str, str]]) -> str:
    text = "".join(f"{head} :- {body}.\n" for head, body in clauses)
    return text.replace("@", ", ".join(features))


def poker() -> str:
    """As in the KILL slides: a clause for each way of holding a hand, and rules that overlap."""
    ranks = POKER[1::2]
    pairs, total = list(combinations(ranks, 2)), " + ".join(ranks)
    clauses = [
        (f"{name}(@)", ", ".join(f"{same[0]} = {other}" for other in same[1:]))
        for name, size in (("pair", 2), ("three", 3), ("four", 4))
        for same in combinations(ranks, size)
    ]
    clauses += [
        ("two_pairs(@)", f"{a} = {b}, {c} = {d}")
        for (a, b), (c, d) in combinations(pairs, 2)
        if len({a, b, c, d}) == 4
    ]
    lowest = f"lowest({', '.join(ranks)}, Low)"
    clauses += [
        (lowest, ", ".join([*(f"{a} =< {b}" for b in ranks if b != a), f"Low is {a}"]))
        for a in ranks
    ]
    clauses += [
        ("flush(@)", "S1 = S2, S1 = S3, S1 = S4, S1 = S5"),
        ("run(@)", f"{lowest}, ({total}) = ((5 * Low) + 10), \\+ pair(@)"),
        ("royal(@)", f"{lowest}, Low = 1, ({total}) = 47, \\+ pair(@)"),
        *(
            (f"class(@, {name})", f"{name}(@)")
            for name in ("pair", "two_pairs", "three", "flush", "four")
        ),
        ("class(@, straight)", "run(@)"),
        ("class(@, straight)", "royal(@)"),
        ("class(@, full_house)", "three(@), two_pairs(@), \\+ four(@)"),
        ("class(@, straight_flush)", "run(@), flush(@)"),
        ("class(@, royal_flush)", "royal(@), flush(@)"),
        ("class(@, nothing)", "\\+ pair(@), \\+ flush(@), \\+ run(@), \\+ royal(@)"),
    ]
    return _written(POKER, clauses)


def splice() -> str:
    """Table 2 of the KINS paper, over one-hot columns."""
    clauses = [
        (f"{name}(@)", ", ".join(spot + base for spot, base in zip(SPOTS[start:], codon)))
        for name, starts in (("ei_stop", (25, 26, 27)), ("ie_stop", (31, 32, 33)))
        for start in starts
        for codon in ("taa", "tag", "tga")
    ]
    count = " + ".join(spot + base for spot in SPOTS[15:25] for base in "ct")
    clauses += [
        ("rich(@)", f"6 =< ({count})"),
        (
            "donor(@)",
            "\\+ (X_3a = 0, X_3c = 0), X_2a, X_1g, X1g, X2t, \\+ (X3a = 0, X3g = 0), "
            "X4a, X5g, X6t, \\+ ei_stop(@)",
        ),
        ("acceptor(@)", "rich(@), \\+ (X_3c = 0, X_3t = 0), X_2a, X_1g, X1g, \\+ ie_stop(@)"),
        ("class(@, ei)", "donor(@)"),
        ("class(@, ie)", "acceptor(@)"),
        ("class(@, n)", "\\+ donor(@), \\+ acceptor(@)"),
    ]
    return _written(SPLICE, clauses)
