"""Public sets of constraints, as rules and as tests in numpy that owe nothing to onnx-ski."""

import gzip
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

HIERARCHIES = {
    "ImCLEF07A": ("ImCLEF07A_Train", "ImCLEF07A_Test"),
    "Cell cycle, FunCat": ("cellcycle_FUN.train", "cellcycle_FUN.test"),
    "Eisen, GO": ("eisen_GO.train", "eisen_GO.test"),
}
LINEAR = ("botnet", "url", "faults", "heloc")


class Clauses(NamedTuple):
    """Each clause lists labels from 1, of which one must be on or, if negative, off."""

    width: int
    clauses: list[list[int]]

    def rules(self) -> str:
        lines = [f":- classes([{', '.join(f'c{k + 1}' for k in range(self.width))}])."]
        for head, *rest in self.clauses:
            goals = ", ".join("\\+ " * (k > 0) + f"predicted(c{abs(k)})" for k in rest)
            lines.append(f"{'always' if head > 0 else 'never'}(c{abs(head)}) :- {goals}.")
        return "\n".join(lines)

    def broken(self, is_on: np.ndarray) -> np.ndarray:
        met = [(is_on[:, np.abs(c) - 1] == (np.array(c) > 0)).any(axis=1) for c in self.clauses]
        return ~np.all(met, axis=0)


def road(folder: Path) -> Clauses:
    header, *lines = (folder / "road" / "requirements_dimacs.txt").read_text().splitlines()
    clauses = [[int(word) for word in line.split()[:-1]] for line in lines if line.strip()]
    return Clauses(int(header.split()[2]), clauses)


class Hierarchy(NamedTuple):
    names: list[str]
    # The columns of each child and of one of its parents.
    links: list[tuple[int, int]]

    @property
    def clauses(self) -> Clauses:
        return Clauses(len(self.names), [[parent + 1, -child - 1] for child, parent in self.links])


def _arff(folder: Path, name: str) -> tuple[list[str], list[list[str]]]:
    with gzip.open(folder / "hierarchies" / f"{name}.arff.gz", "rt") as file:
        header, _, rows = file.read().partition("@DATA")
    (classes,) = re.findall(r"hierarchical\s+(\S+)", header)
    return classes.split(","), [line.split(",") for line in rows.split()]


def hierarchy(folder: Path, name: str) -> Hierarchy:
    """A tree is listed as paths, and a DAG as links from `root` down."""
    listed = _arff(folder, name)[0]
    if listed[0].startswith("root/"):
        pairs = [link.split("/")[::-1] for link in listed]
    else:
        steps = [path.split("/") for path in listed]
        pairs = [("/".join(s[: k + 1]), "/".join(s[:k])) for s in steps for k in range(len(s))]
    columns = {child: k for k, child in enumerate(dict.fromkeys(child for child, _ in pairs))}
    links = {(columns[child], columns[parent]) for child, parent in pairs if parent in columns}
    return Hierarchy(list(columns), sorted(links))


def examples(folder: Path, name: str, classes: Hierarchy) -> tuple[np.ndarray, np.ndarray]:
    """Give features, with NaN where one is missing, and labels with all their ancestors."""
    rows, columns = _arff(folder, name)[1], {n: k for k, n in enumerate(classes.names)}
    x = np.array([[cell.replace("?", "nan") for cell in row[:-1]] for row in rows], np.float32)
    is_on = np.zeros((len(columns), len(rows)), bool)
    for index, row in enumerate(rows):
        is_on[[columns[label] for label in row[-1].split("@")], index] = True
    while todo := [(c, p) for c, p in classes.links if (is_on[c] > is_on[p]).any()]:
        for child, parent in todo:
            is_on[parent] |= is_on[child]
    return x, is_on.T


class System(NamedTuple):
    """Each row of `factors`, times the values, is at least its bound, or above it if strict."""

    path: Path
    factors: np.ndarray
    bounds: np.ndarray
    is_strict: np.ndarray

    @property
    def width(self) -> int:
        return self.factors.shape[1]

    def rules(self) -> str:
        lines = [f":- outputs([{', '.join(f'Y{k}' for k in range(self.width))}])."]
        for row, bound, is_strict in zip(self.factors, self.bounds, self.is_strict):
            terms = " + ".join(f"{row[k]:g} * Y{k}" for k in np.flatnonzero(row))
            lines.append(f"always({terms} {'>' if is_strict else '>='} {bound:g}).")
        return "\n".join(lines)

    def broken(self, values: np.ndarray) -> np.ndarray:
        """Two terms must hold exactly, and longer sums to 1e-6 of their terms' size."""
        values, is_long = values.astype(np.float64), (self.factors != 0).sum(axis=1) > 2
        slack = 1e-6 * (np.abs(values) @ np.abs(self.factors.T) + np.abs(self.bounds)) * is_long
        room = values @ self.factors.T - self.bounds + slack
        return ~np.where(self.is_strict, room > 0, room >= 0).all(axis=1)


def system(folder: Path, name: str) -> System:
    path = folder / "linear" / f"{name}_constraints.txt"
    ordering, *lines = path.read_text().strip().splitlines()
    factors = np.zeros((len(lines), len(ordering.split()) - 1))
    for row, line in zip(factors, lines):
        for sign, size, column in re.findall(r"([-+]?)([\d.]*)y_(\d+)", line.replace(" ", "")):
            row[int(column)] += float(sign + (size or "1"))
    bounds = np.array([float(line.split()[-1]) for line in lines])
    return System(path, factors, bounds, np.array([">=" not in line for line in lines]))
