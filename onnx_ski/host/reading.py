"""Reads a stem as a head: tries each tensor that its outputs share, and keeps the best reading."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import FLOATS
from onnx_ski.errors import ModelError, listing
from onnx_ski.graph.index import SAME_VALUES, Graph, attribute
from onnx_ski.host import probing, views
from onnx_ski.host.asked import Asked, Unreadable
from onnx_ski.host.axes import Sizes, find_axes
from onnx_ski.host.head import Axes, Decision, Form, Head, Link
from onnx_ski.host.operators import CLASSIFIERS, REGRESSORS
from onnx_ski.host.probing import Probing, Reading
from onnx_ski.host.stems import Stem
from onnx_ski.host.tail import FREE_SIZES, Sample, Tail, served
from onnx_ski.host.wiring import is_unbounded, linear_classifier, unfused
from onnx_ski.tasks.regression import Regression

_LINEAR = (*SAME_VALUES, "Add", "Sub", "Mul", "Div", "Resize", "BatchNormalization", "Scaler")
_KEEP_A_RANGE = ("Exp", "Softplus", "Sigmoid", "Tanh", "Softsign")
_CHOOSERS = (*CLASSIFIERS, "Softmax", "LogSoftmax", "ArgMax")
# A tail with more shared tensors than this has its scores among the last of them.
_MOST_TRIED, _MOST_WATCHED = 16, 32
# How roughly a quantised tail follows its scores.
_QUANTISED = 0.05


def read_head(graph: Graph, stem: Stem, asked: Asked) -> Head:
    reader = _Reader(graph, stem, asked)
    is_regressor = reader.source is not None and reader.source.op_type in REGRESSORS
    gives_values = asked.expects_values or (is_regressor and not asked.names)
    is_regression = gives_values and not (asked.task or is_classifier(graph, stem))
    if is_regression or asked.task == "regression":
        head = reader.regression()
    else:
        head = reader.classifier()
    later = [
        graph.layout(name)
        for index in graph.downstream([head.scores.tensor])
        for name in graph.nodes[index].output
    ]
    types = [head.dtype, *(layout.dtype for layout in later if layout and layout.dtype in FLOATS)]
    return replace(head, narrowest=min(types, key=FLOATS.index))


def is_classifier(graph: Graph, stem: Stem) -> bool:
    tail = graph.upstream(stem.outputs, until=stem.chain[:1]) | {graph.maker.get(stem.root, -1)}
    return any(graph.nodes[index].op_type in _CHOOSERS for index in tail if index >= 0)


class _Reader:
    def __init__(self, graph: Graph, stem: Stem, asked: Asked) -> None:
        self.graph, self.stem, self.asked = graph, stem, asked
        self.source = graph.producer(stem.root)
        self.served = [served(graph, output) for output in stem.outputs]
        for output in graph.model.proto.graph.output:
            if output.name in self.served and output.type.HasField("sequence_type"):
                raise Unreadable(
                    f"'{output.name}' is a sequence of tensors, and a head is one tensor. "
                    "Export each of them as an output of its own."
                )
        # The length of any input axis that may vary, at which the tail's shapes were seen.
        self._size = FREE_SIZES[0]
        chain = [name for name in stem.chain if served(graph, name) == name]
        chain = [name for name in chain if (graph.layout(name) or ("float32",))[0] in FLOATS]
        if not chain:
            raise Unreadable(f"'{stem.outputs[0]}' is made from no scores.")
        # A layer's bias, and any reshaping, still belong to the layer.
        while (
            chain[1:]
            and chain[0] != asked.scores
            and not self.picks
            and self._is_linear(*chain[:2])
        ):
            del chain[0]
        self.chain = chain

    def _is_linear(self, before: str, after: str) -> bool:
        node = self.graph.nodes[self.graph.maker[after]]
        is_direct = [name for name in node.input if name in self.graph.valued] == [before]
        return (
            node.op_type in _LINEAR
            and is_direct
            and (node.op_type != "Div" or node.input[0] == before)
        )

    @cached_property
    def picks(self) -> tuple[Decision, ...]:
        node = self.source
        if node is None or node.op_type not in CLASSIFIERS or not node.output[0]:
            return ()
        labels = (
            attribute(node, "classlabels_strings")
            or attribute(node, "classlabels_int64s")
            or attribute(node, "classlabels_ints")
        )
        is_used = self.graph.readers[node.output[0]] or node.output[0] in self.graph.outputs
        return (Decision(node.output[0], tuple(labels)),) if is_used else ()

    @cached_property
    def sample(self) -> Sample:
        return Sample(
            self.graph, [*[pick.tensor for pick in self.picks], *self.chain[-_MOST_TRIED:]]
        )

    @cached_property
    def _larger(self) -> Sample:
        sizes = (2 * self.sample.size,)
        return Sample(self.graph, self.chain[-_MOST_TRIED:], sizes)

    def _layout(self, name: str) -> tuple[str, Sizes, tuple[int, ...]]:
        """Give a tensor's type, its sizes after the batch, and sizes at which it can be run."""
        layout = self.graph.layout(name)
        if layout and layout.shape:
            sizes = layout.shape[1:]
            is_last = self.served == [name] and any(sizes) and self._varies
            if None not in sizes or is_last:
                return layout.dtype, sizes, tuple(size or 2 for size in sizes)
        values, self._size = self.sample.tensors[name], self.sample.size
        if values.dtype.name not in FLOATS or values.shape[:1] != (self.sample.count,):
            raise Unreadable(f"'{name}' does not have a row of scores for each example.")
        other = self._larger.tensors[name].shape if self._varies else values.shape
        sizes = tuple(a if a == b else None for a, b in zip(values.shape[1:], other[1:]))
        return values.dtype.name, sizes, values.shape[1:]

    @cached_property
    def _varies(self) -> bool:
        return any(
            None in (self.graph.shape(given.name) or (0,))[1:] for given in self.graph.inputs
        )

    def regression(self) -> Head:
        graph, asked = self.graph, self.asked
        scores = asked.scores or self.chain[-1]
        if scores not in graph.maker:
            raise Unreadable(f"'{scores}' is an input, and the model does nothing to it.")
        same = [name for name in self.served if self.graph.has_values_of(name, scores)]
        floats = [name for name in self.served if (graph.layout(name) or ("float32",))[0] in FLOATS]
        if (asked.output in floats and asked.output not in same) or (floats and not same):
            wanted = asked.output or floats[0]
            others = listing(name for name in self.stem.outputs if name != wanted)
            raise Unreadable(
                f"{others} would not follow a bound on '{wanted}', which is made later. "
                + (f"Give --head {same[0]}, or export" if same else "Export")
                + " the model with one of them."
            )
        dtype, sizes, _ = self._layout(scores)
        axes, width = find_axes(graph, scores, sizes, asked, gives_values=True)
        form = Form(scores, "logits", width, axes)
        names = asked.names if len(asked.names or ()) == width or asked.expects_values else None
        linear = self._before_squashing(scores)
        is_alike = linear is not None and not asked.scores and self._layout(linear)[1] == sizes
        plain = [
            name for name in same if graph.shape(name) == graph.shape(scores) or not axes.positions
        ]
        shown = form._replace(tensor=next(iter(plain), scores))
        return Head(
            self.stem.outputs,
            Regression(Classes(width, names), width),
            form,
            dtype,
            shown,
            linear=linear if is_alike else None,
        )

    def _before_squashing(self, scores: str) -> str | None:
        """Find what goes into the first operator that keeps a regression within a range."""
        end = self.chain.index(scores) + 1 if scores in self.chain else 0
        for node in map(self.graph.producer, self.chain[1:end]):
            if node and node.op_type in _KEEP_A_RANGE and node.input[0] in self.graph.maker:
                return node.input[0]
        return None

    def _misfit(self, reading: Reading) -> tuple[bool, int]:
        """Order readings by whether they have the classes that were named, and then by rank."""
        return len(self.asked.names or ()) not in (0, reading.head.task.classes.count), reading.rank

    def classifier(self) -> Head:
        readings, faults = list[Reading](), list[ModelError]()
        for tensor, link, gain, is_paired in self._candidates():
            try:
                readings.append(self._read(tensor, link, gain, is_paired))
            except ModelError as fault:
                faults.append(fault)
                continue
            if self._misfit(readings[-1]) == (False, probing.EXACT):
                break
        # Raw scores are no fallback for probabilities, which they would put out of range.
        natures = {} if self._is_evident or linear_classifier(self.source) else self._natures
        if any(natures.get(name) == "unit" for name in self.chain):
            readings = [reading for reading in readings if reading.rank != probing.RAW]
        is_squashed = all(natures.get(name) == "bounded" for name in self.served)
        if is_squashed and not self.asked.task and all(r.rank == probing.RAW for r in readings):
            return replace(self.regression(), is_settled=False)
        if not readings:
            reasons = [fault for fault in faults if isinstance(fault, Unreadable)]
            raise (reasons or faults or [self._votes()])[0]
        head = min(readings, key=self._misfit).head
        return head if head.is_settled else replace(self.regression(), is_settled=False)

    def _votes(self) -> Unreadable:
        return Unreadable(
            f"the label '{self.stem.outputs[0]}' does not follow any scores that the model "
            "gives, so no guarantee on it can be built. Export the model with probabilities."
        )

    @cached_property
    def _is_evident(self) -> bool:
        """Whether the wiring alone shows logits: a layer, and then at most one usual activation."""
        after = [self.graph.nodes[self.graph.maker[name]].op_type for name in self.chain[1:]]
        is_activated = after[:1] in ([], ["Softmax"], ["LogSoftmax"], ["Sigmoid"])
        is_usual = is_activated and all(op in SAME_VALUES for op in after[1:])
        return (
            is_unbounded(self.graph, self.chain[0])
            and is_usual
            and self.asked.scores is None
            and len(self.served) == 1
            and self.served[0] in self.chain
        )

    @cached_property
    def _swept(self) -> dict[str, Array] | None:
        """Run the tail over its whole range, if known. The last third of the rows is wild."""
        is_long = len(self.chain) > _MOST_TRIED
        if self.picks or is_long or not is_unbounded(self.graph, self.chain[0]):
            return None
        try:
            dtype, _, shape = self._layout(self.chain[0])
            scales = np.repeat([1, 1e2, 1e4], 2 if np.prod(shape) > 1000 else 16)[:, None]
            rows = np.random.default_rng(0).normal(size=(len(scales), int(np.prod(shape)))) * scales
            wanted = [*self.chain, *self.served]
            tail = Tail(self.graph, self.chain[0], (dtype, shape), Axes(), wanted, size=self._size)
            return tail.run(rows)[0]
        except ModelError:
            return None

    @property
    def _seen(self) -> dict[str, Array]:
        return self._swept or self.sample.tensors

    @cached_property
    def _tolerance(self) -> float:
        graph = self.graph
        nodes = [graph.nodes[index] for index in graph.downstream(self.chain[:1])]
        layouts = [graph.layout(name) for name in (self.chain[0], *(n.output[0] for n in nodes))]
        if any(node.op_type == "QuantizeLinear" for node in nodes):
            return _QUANTISED
        return 0.01 if any(layout and layout.dtype == "float16" for layout in layouts) else 1e-3

    @cached_property
    def _natures(self) -> dict[str, str]:
        """Tell whether each shared tensor lies in [0, 1], in another range, or anywhere."""
        natures, graph = {}, self.graph
        for name, values in self._seen.items():
            if values.dtype.kind != "f" or name not in graph.maker:
                continue
            sizes = np.nan_to_num(np.abs(values.astype(float)))
            if self._swept:
                _, large, wild = np.array_split(sizes, 3)
                # Quantised logits are bounded too, but only to be stored.
                is_level = wild.max(initial=0) / 2 < large.max(initial=0)
                is_bounded = is_level and self._tolerance < _QUANTISED
            else:
                nodes = [graph.nodes[index] for index in graph.upstream([name])]
                is_bounded = sizes.max() <= 1 and any(
                    "Tanh" in (n.op_type, attribute(n, "activation")) for n in nodes
                )
            natures[name] = "unit" if views.is_unit(values) else "bounded" if is_bounded else "real"
        return natures

    def _candidates(self) -> Iterator[tuple[str, Link, float, bool]]:
        """List each possible score tensor, its link and gain, and if it has one logit."""
        graph, linear = self.graph, linear_classifier(self.source)
        if linear and self.stem.root == self.chain[0]:
            yield self.stem.root, linear[0], 1.0, linear[1]
            return
        if self._is_evident and self.chain[0] in graph.maker:
            yield self.chain[0], "logits", 1.0, False
            return
        names = [name for name in self.chain[-_MOST_TRIED:][::-1] if name in self._natures]
        names = [self.asked.scores] if self.asked.scores in names else names
        is_fused = any(unfused(graph, name) for name in names)
        for name in names if not is_fused else ():
            if self._may_be_logits(name) and (gain := self._gain(name)):
                yield name, "logits", gain, False
        for name in names:
            is_shares = self._natures[name] == "unit" or self._is_normalised(name)
            if is_shares and (not is_fused or unfused(graph, name)):
                yield name, "softmax", 1.0, False

    def _may_be_logits(self, name: str) -> bool:
        nature = self._natures[name]
        if nature == "bounded" and any(self.graph.has_values_of(o, name) for o in self.served):
            return False
        # What reads log-probabilities counts on their adding up, which a guard would undo.
        is_logarithm = name != self.chain[0] and views.is_log_normalised(self._seen[name])
        return nature != "unit" and not is_logarithm

    def _is_normalised(self, name: str) -> bool:
        """Whether a tensor holds weights, such as votes, that the tail divides by their sum."""
        readers = {self.graph.nodes[index].op_type for index in self.graph.readers[name]}
        is_summed = not readers.isdisjoint(("ReduceSum", "ReduceL1", "Normalizer"))
        return is_summed and not (self._seen[name] < 0).any()

    def _gain(self, name: str) -> float:
        """See whether a classifier's own label goes to its highest score or its lowest."""
        if not self.picks:
            return 1.0
        (pick,), tensors = self.picks, self.sample.tensors
        scores, labels = tensors[name].reshape(self.sample.count, -1), np.array(pick.values, object)
        known = np.isfinite(scores).all(axis=1)
        for gain in (1.0, -1.0) if scores.shape[1] == len(labels) else ():
            agrees = labels[(gain * scores).argmax(axis=1)] == tensors[pick.tensor].ravel()
            if not known.any() or agrees[known].mean() > 0.8:
                return gain
        return 0.0

    def _read(self, tensor: str, link: Link, gain: float, is_paired: bool) -> Reading:
        graph, asked = self.graph, self.asked
        dtype, sizes, shape = self._layout(tensor)
        axes, columns = find_axes(graph, tensor, sizes, asked, gives_values=False)
        after = sorted(graph.downstream([tensor]) & graph.upstream(self.served))
        made = [name for index in after for name in graph.nodes[index].output[:1]]
        inner = [n for n in made if n in graph.valued and (graph.layout(n) or ("",))[0] in FLOATS]
        wanted = list(dict.fromkeys([*self.served, *inner[:_MOST_WATCHED]]))
        tail = Tail(graph, tensor, (dtype, shape), axes, wanted, self.picks, self._size)

        def read(link: Link) -> Reading:
            form = Form(tensor, link, columns, axes, gain)
            reading = Probing(
                graph, self.stem, asked, tail, form, columns - is_paired, self._tolerance
            ).read()
            return reading._replace(head=replace(reading.head, unfused=unfused(graph, tensor)))

        if link != "softmax" or linear_classifier(graph.producer(tensor)):
            return read(link)
        totals = axes.rows(self._seen[tensor], columns).sum(axis=1)
        if columns > 1 and asked.task != "multilabel":
            reading = read("softmax")
            sums_to_one = np.allclose(totals[np.isfinite(totals)], 1, atol=0.1)
            if reading.head.decision or asked.task or sums_to_one:
                return reading
        return read("sigmoid")
