"""Checks a patched model before it is written: ONNX's checker, then a run beside its host.

Both models are run whole, so that every output is what a user will get.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from onnx_ski.analysis.made_up_rows import Aim, RowMaker, place
from onnx_ski.analysis.observer import Observed, Observer
from onnx_ski.analysis.served import Output, Served
from onnx_ski.circuit.operations import Array, Stage
from onnx_ski.circuit.theory import GUARANTEED, Rule
from onnx_ski.errors import ModelError, counted, listing
from onnx_ski.graph.cut import cut
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.model import Model
from onnx_ski.graph.save import checker_fault
from onnx_ski.host.head import Head
from onnx_ski.host.operators import WEIGHTED
from onnx_ski.host.tail import FREE_SIZES
from onnx_ski.host.tail import served as unzipped
from onnx_ski.patch.answers import places_of, unpadded
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.splice import Splice
from onnx_ski.runtime.runner import Feeds, Runner, agree, row_count, take
from onnx_ski.runtime.sessions import open_session
from onnx_ski.tasks.task import Answers

log = logging.getLogger("onnx_ski")

# Rows are few where they are large, and where the rules are so many that each row is slow.
_ROWS, _FEW_ROWS, _NUMBERS, _CELLS = 256, 4, 2**21, 2**29
_AIMS, _SOLVED, _SOLVER_SECONDS = 3, 50, 1.0
_TO_SHARES = ("Softmax", "LogSoftmax", "Sigmoid", "HardSigmoid", "QLinearSoftmax", "QLinearSigmoid")


def verify_alone(model: Model, run: bool) -> list[str]:
    """Check a model that has no host to be compared with."""
    verified = ["passes ONNX's full checker"]
    if fault := checker_fault(model):
        log.warning("The model fails ONNX's checker even without rules: %s", fault)
        verified = []
    if run:
        open_session(model)
    return [*verified, *["loads in onnxruntime"] * run]


def verify(patch: Patch, model: Model, run: bool) -> list[str]:
    """List what was found to be true. A model that breaks a promise raises instead."""
    if patch.plan.choices.logic:
        return verify_alone(model, run)
    verified = ["passes ONNX's full checker"]
    if fault := checker_fault(model):
        if not checker_fault(Splice(patch.host.graph).finish()[0]):
            raise ModelError(
                f"the patched model fails ONNX's checker, so it was not written: {fault}"
            )
        log.warning("The model fails ONNX's checker even without rules: %s", fault)
        verified = []
    return [*verified, *(_Trial(patch, model).findings() if run else ())]


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ModelError(
            f"the patched model {fault}, so it was not written. Its head may end in operators "
            "that onnx-ski misreads: check --head and --task, or export the model's logits."
        )


def _vocabulary(graph: Graph, name: str) -> int:
    """Give the length of the shortest embedding that an input indexes, or 0 if there is none."""
    shapes = [
        graph.shape(node.input[0])
        for node in graph.nodes
        if node.op_type == "Gather"
        and node.input[0] in graph.stored
        and not attribute(node, "axis", 0)
        and graph.has_values_of(node.input[1], name)
    ]
    return min((shape[0] or 0 for shape in shapes if shape), default=0)


class _Trial:
    def __init__(self, patch: Patch, model: Model) -> None:
        self.patch, self.theory, self.graph = patch, patch.theory, patch.host.graph
        self.names = list(
            dict.fromkeys(unzipped(self.graph, output) for output in self.graph.outputs)
        )
        inner = [name for head in patch.host.heads for name in head.tensors]
        self._pairs = [
            n.output[0]
            for n in self.graph.nodes
            if n.op_type == "Softmax" and (self.graph.shape(n.output[0]) or ())[1:] == (2,)
        ]
        self.host = Runner(cut(self.graph.model, [*self.names, *inner, *self._pairs]))
        added = [output.name for output in model.proto.graph.output][len(self.graph.outputs) :]
        self.patched, patched = Runner(cut(model, [*self.names, *inner, *added])), Graph(model)
        prefix = self.graph.free_prefix("ski")
        made = [index for index, node in enumerate(patched.nodes) if node.name.startswith(prefix)]
        reached = {
            *made,
            *patched.downstream(name for index in made for name in patched.nodes[index].output),
        }
        self.reached = {name for name in self.names if patched.maker.get(name) in reached}
        self.maker, self.random = RowMaker(self.theory), np.random.default_rng(0)
        is_acting = any(rule.kind != "learned" for rule in self.theory.rules)
        self.observer = Observer(patch) if is_acting else None
        self.size = FREE_SIZES[0]
        self.rows = self.guarded = self.same = 0
        self.gap, self.held = 0.0, set[int]()

    def _rows(self, aims: Sequence[Aim]) -> dict[str, Array]:
        feeds = {}
        for given in self.theory.schema.fed:
            shape = (len(aims), *(length or self.size for length in given.shape))
            is_float = "float" in given.dtype
            feeds[given.name] = (
                self.random.normal(size=shape).astype(given.dtype)
                if is_float
                else np.full(shape, "" if given.dtype == "object" else 1, given.dtype)
            )
            # On one token throughout, a tagger would never break a rule between neighbours.
            if "int" in given.dtype and (count := _vocabulary(self.graph, given.name)):
                count = min(count, np.iinfo(given.dtype).max)
                feeds[given.name] = self.random.integers(count, size=shape).astype(given.dtype)
        self.maker.scatter(feeds)
        place(feeds, aims)
        if (mask := self.theory.schema.mask) and mask.tensor in feeds and self.size > 8:
            # Rows that are aimed at their last position keep it.
            feeds[mask.tensor][::4, ..., -3:] = 0
        return feeds

    def _accepted(self, feeds: Feeds) -> tuple[Feeds, dict[str, Array]]:
        """Leave out rows that the host rejects, such as a number past an embedding's end."""
        try:
            return feeds, self.host.run(feeds)
        except ModelError as error:
            kept, fault = [], error
        for row in range(row_count(feeds)):
            try:
                self.host.run(take(feeds, slice(row, row + 1)))
                kept.append(row)
            except ModelError:
                if not kept and row >= _ROWS // 4:
                    break
        if not kept:
            raise fault
        feeds = take(feeds, np.array(kept))
        return feeds, self.host.run(feeds)

    def _room(self) -> int:
        """How many rows may be run at once."""
        sizes = [
            int(np.prod([length or self.size for length in given.shape]))
            for given in self.theory.schema.fed
        ]
        heads = self.patch.host.heads
        widest = max(
            *sizes, *[head.width * (self.size if head.has_positions else 1) for head in heads]
        )
        if self.host.step(self._rows([{}])) < _ROWS // 4 and not self.host.fixed_batch:
            return _FEW_ROWS
        numbers = max(widest * 8, len(self.theory.circuit.ops) // 8)
        return int(np.clip(_NUMBERS // numbers, _FEW_ROWS, _ROWS))

    def findings(self) -> Iterator[str]:
        for self.size in FREE_SIZES:
            try:
                first = self._accepted(self._rows([{}] * self._room()))
                break
            except ModelError as error:
                fault = error
        else:
            raise ModelError(
                "the patch cannot be verified, because the host rejects every made-up row. "
                f"To write it unverified, give --no-verify. The cause: {fault}"
            )
        self._compare(*first)
        guarantees = [
            r
            for r in self.theory.of_kind(*GUARANTEED)
            if self.theory.circuit.types[r.holds].stage < Stage.ANSWERS
        ]
        self._aim_at(guarantees)
        if not self.guarded and any(map(self.theory.is_relation, self.theory.rules)):
            yield f"guarantees kept on {counted(self.rows, 'probe row')}, as the host keeps them"
        elif self.theory.of_kind(*GUARANTEED):
            yield (
                f"guarantees kept on the {self.guarded:,} of {counted(self.rows, 'probe row')} "
                "where one holds"
            )
        if lines := sorted(
            {rule.clause.line for rule in guarantees if rule.clause.start not in self.held}
        ):
            yield f"no probe row made line {listing(lines)} hold"
        if self.same:
            match = f"within {self.gap:.1g} of" if self.gap else "equal to"
            yield (
                f"{match} the original on the {counted(self.same, 'probe row')} where no rule "
                "acts yet"
            )
        elif not self.guarded:
            yield f"finite on {counted(self.rows, 'probe row')}"

    def _unheld(self, guarantees: list[Rule], most: int) -> list[Rule]:
        """One rule for each clause that has held on no row yet."""
        by_clause = {rule.clause.start: rule for rule in guarantees}
        return [rule for start, rule in by_clause.items() if start not in self.held][:most]

    def _aim_at(self, guarantees: list[Rule]) -> None:
        """Make each guarantee hold on some row: by guessing, and then with z3."""
        room, budget = self._room(), _CELLS // len(self.theory.circuit.ops)
        for _ in range(_AIMS):
            left = self._unheld(guarantees, budget)
            budget -= len(left)
            tries = 2 if len(left) < room // 2 else 1
            self._try([self.maker.aim([r.outright]) for r in left for _ in range(tries)], room)
        types = self.theory.circuit.types
        truths = [rule.holds for rule in self._unheld(guarantees, budget)]
        if truths := [truth for truth in truths if types[truth].stage == Stage.INPUTS][:_SOLVED]:
            from onnx_ski.analysis.formulas import solved

            self._try(solved(self.theory, truths, _SOLVER_SECONDS), room)

    def _try(self, aims: Sequence[Aim], room: int) -> None:
        for start in range(0, len(aims), room):
            try:
                accepted = self._accepted(self._rows(aims[start : start + room]))
            except ModelError:
                continue
            self._compare(*accepted)

    def _compare(self, feeds: Feeds, old: dict[str, Array]) -> None:
        host, count = self.patch.host, row_count(feeds)
        new = self.patched.run(feeds)
        before, after = [
            [unpadded(host, head, head.read(own), feeds) for head in host.heads]
            for own in (old, new)
        ]
        observed = self.observer.see(feeds, after) if self.observer else []
        acted, guarded = np.zeros(count, bool), np.zeros(count, bool)
        if self.observer:
            for is_broken, _ in self.observer.outcomes(feeds, after, observed):
                _require(not is_broken.any(), "breaks a guarantee")
            was = (
                self.observer.see(feeds, before)
                if any(map(self.theory.is_relation, self.theory.rules))
                else observed
            )
            for head, answers, seen, earlier in zip(host.heads, after, observed, was):
                kinds, holds, examples = (
                    seen.firings.kinds,
                    seen.firings.holds,
                    places_of(answers)[0],
                )
                is_guarded = holds[np.isin(kinds, GUARANTEED)].any(axis=0) | earlier.unmet.any(
                    axis=0
                )
                is_weighted = holds[kinds == "weighted"].any(axis=0)
                guarded[examples[is_guarded]] = True
                acted[examples[is_guarded | is_weighted]] = True
                self.held.update(
                    seen.rules[i].clause.start for i in np.flatnonzero(holds.any(axis=1))
                )
                self._check_served(head, answers, seen, old, new)
        for own, found in zip(before, after):
            is_finite = np.isfinite(own.values).all(axis=1)
            _require(
                not np.isnan(found.values[is_finite]).any(), "gives NaN where the host does not"
            )
        self.rows, self.guarded = self.rows + count, self.guarded + int(guarded.sum())
        is_changed = self.patch.parameters.has_weight or any(
            r.say != 1 for r in self.patch.parameters.readouts
        )
        self._check_the_rest(old, new, np.zeros(count, bool) if is_changed else ~acted)

    def _check_the_rest(self, old: dict[str, Array], new: dict[str, Array], is_idle: Array) -> None:
        layouts = [self.graph.layout(name) for node in self.graph.nodes for name in node.output[:1]]
        is_coarse = any(layout and layout.dtype == "float16" for layout in layouts)
        is_coarse |= any("QuantizeLinear" in node.op_type for node in self.graph.nodes)
        self.same += int(is_idle.sum())
        for name in (name for name in self.names if isinstance(old[name], np.ndarray)):
            is_by_row = old[name].shape[:1] == is_idle.shape
            rows = is_idle if name in self.reached and is_by_row else Ellipsis
            if name in self.reached and not (is_by_row and is_idle.any()):
                continue
            ours, theirs = new[name][rows], old[name][rows]
            kept = ours.shape == theirs.shape and agree(ours, theirs, 0.05 if is_coarse else 1e-3)
            # Rounding can tip a near tie between huge scores, so a stray row is not a fault.
            _require(
                np.mean(kept) >= 0.9 or not ours.size,
                f"differs from its host in '{name}' where no rule acts",
            )
            if ours.dtype.kind == "f":
                with np.errstate(invalid="ignore"):
                    self.gap = max(self.gap, float(np.nanmax(np.abs(ours - theirs), initial=0)))

    def _check_served(
        self,
        head: Head,
        answers: Answers,
        seen: Observed,
        old: dict[str, Array],
        new: dict[str, Array],
    ) -> None:
        if head.task.gives_values:
            return
        count = len(answers.values) if answers.present is None else answers.present.size
        heads = [other for other in self.patch.host.heads if other is not head]
        others = {unzipped(self.graph, output) for other in heads for output in other.outputs}
        outputs = []
        for name in self.names:
            size = old[name].size if isinstance(old[name], np.ndarray) else 0
            if name in others or not size or size % count:
                continue
            before, after = [_by_answer(own[name], count, head, answers) for own in (old, new)]
            is_first = any(np.array_equal(old[pair][:, :1], before) for pair in self._pairs)
            is_reached, is_squashed = name in self.reached, self._is_squashed(name)
            outputs.append(Output(name, before, after, is_reached, is_squashed, is_first))
        task, demands = head.task, seen.demands
        served = Served(outputs, task.classes, task.gives_one, demands.barred.T, demands.forced.T)
        for fault in served.faults():
            _require(False, fault)

    def _is_squashed(self, name: str) -> bool:
        graph = self.graph
        layers = {node.output[0] for node in graph.nodes if node.op_type in WEIGHTED}
        return any(
            graph.nodes[i].op_type in _TO_SHARES for i in graph.upstream([name], until=layers)
        )


def _by_answer(tensor: Array, count: int, head: Head, answers: Answers) -> Array:
    """Give an output a row for each answer, whichever end its positions are at."""
    width, shape = tensor.size // count, tensor.shape
    if len(shape) > 2 and shape[1] == width and (shape[-1] != width or head.scores.axes.is_first):
        tensor = tensor.reshape(len(tensor), width, -1).swapaxes(1, 2)
    rows = tensor.reshape(count, width)
    rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows
    return rows if answers.present is None else rows[answers.present.ravel()]
