"""What every file of found rules must be."""

import re

import onnx_ski


def goals_in(found):
    """List each clause's goals, as text."""
    bodies = [" ".join(clause.text.split()).partition(":- ")[2][:-1] for clause in found.clauses]
    return [re.split(r", (?![^\[(]*[\])])(?!\[)", body) for body in bodies]


def injected(host, found):
    """Check the rules strictly, and inject them with no option."""
    assert found.text
    assert not onnx_ski.check(found.text, model=host).findings
    assert not onnx_ski.check(found.text).findings
    assert all(len(goals) <= 4 for goals in goals_in(found))
    return onnx_ski.inject(host, found.text)
