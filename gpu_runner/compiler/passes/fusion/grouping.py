"""Builds a nest for each realized tensor, puts them in order, and joins those that gain from sharing a loop."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ONE, product
from gpu_runner.compiler.ir.lazy import Lazy, MustRealizeError, Shape
from gpu_runner.compiler.ir.nest import size
from gpu_runner.compiler.passes.fusion.storage import Storage
from gpu_runner.compiler.passes.loops import Built, build_nest, build_scatter

# A tensor joins only a nest that is near. One from another layer would keep it in memory for longer, and would differ
# from the other layers' kernels.
NEAR_STEPS = 16
NEAR_CALLS = 3
MOST_MEMBERS = 16
MANY_ROWS = 8192


class Step(Protocol):
    @property
    def reads(self) -> list[Buffer]: ...

    @property
    def writes(self) -> list[Buffer]: ...

    @property
    def may_raise(self) -> bool: ...


@dataclass(frozen=True)
class Group:
    members: tuple[Lazy, ...]
    built: Built
    may_raise: bool
    """Whether one of its members is a bounds check."""

    @property
    def reads(self) -> list[Buffer]:
        return self.built.nest.loads

    @property
    def writes(self) -> list[Buffer]:
        return self.built.nest.writes


class Grouping:
    def __init__(self, storage: Storage, checks: Sequence[Lazy], hosts: Collection[Buffer], on_cpu: bool) -> None:
        """`hosts` are the results of the extern calls that can take an epilogue."""
        self._storage, self._checks, self._hosts, self._on_cpu = storage, dict.fromkeys(checks), hosts, on_cpu
        self._groups: dict[tuple[Lazy, ...], Group] = {}

    def steps(self, calls: Mapping[int, Step]) -> list[Step]:
        """Returns the groups and the extern calls, which are given by their serials, in the order that they run."""
        while True:
            self._realize_what_must_be()
            try:
                order = self._order(calls)
            except MustRealizeError as need:
                self._storage.realize(need.tensor)
                continue
            steps: list[Step] = []
            for item in order:
                if not isinstance(item, Lazy):
                    steps.append(item)
                elif not (self._join_columns(steps, item) or self._join(steps, item) or self._join_rows(steps, item)):
                    steps.append(self._group((item,)))
            if not (missing := self._missing([step.built for step in steps if isinstance(step, Group)])):
                return steps
            for tensor in missing:
                self._storage.realize(tensor)

    def _realize_what_must_be(self) -> None:
        """Builds each tensor's own nest. One that cannot be built names a tensor to realize first."""
        storage, known = self._storage, -1
        # A nest that has inlined what is realized later is built again on the next round. No other is.
        while known < len(storage.realized):
            known = len(storage.realized)
            pending = sorted((tensor.serial, tensor) for tensor in storage.realized)
            while pending:
                try:
                    self._group((pending[0][1],))
                    heapq.heappop(pending)
                except MustRealizeError as need:
                    tensor = storage.updates.get(need.tensor, need.tensor)
                    assert tensor not in storage.realized, "fusion is not making progress"
                    storage.realize(tensor)
                    heapq.heappush(pending, (tensor.serial, tensor))

    def _missing(self, built: Sequence[Built]) -> list[Lazy]:
        # A reduction fused into two nests would cross its input twice. The latest may take the earlier ones with it.
        counts = Counter(reduction for nest in built for reduction in nest.reductions)
        repeated = [sorted((r for r in nest.reductions if counts[r] > 1), key=lambda r: r.serial) for nest in built]
        earlier = {reduction for own in repeated for reduction in own[:-1]}
        if latest := [own[-1] for own in repeated if own and own[-1] not in earlier]:
            return latest
        # A check needs a nest of its own only if no other looks up all of its indices.
        made = {check for nest in built for check in nest.checks}
        return [check for check in self._checks if check not in made and check not in self._storage.realized]

    def _order(self, calls: Mapping[int, Step]) -> list[Lazy | Step]:
        """Keeps the graph's order, but for checks and copies, which go as early as they can, and updates."""
        storage, early = self._storage, self._early()
        work: dict[int, Lazy | Step] = {**calls, **{t.serial: t for t in storage.realized if t not in storage.updates}}
        written, last_read, checked = dict[Buffer, int](), dict[Buffer, int](), -1
        placed: list[tuple[int, bool, Lazy | Step]] = []
        for serial, item in sorted(work.items()):
            step = self._group((item,)) if isinstance(item, Lazy) else item
            is_early = isinstance(item, Lazy) and item in early
            after = max((written.get(buffer, -1) for buffer in step.reads), default=-1) if is_early else serial
            written.update(dict.fromkeys(step.writes, after))
            last_read.update({buffer: max(after, last_read.get(buffer, -1)) for buffer in step.reads})
            if self._on_cpu and step.may_raise:
                checked = max(checked, after)
            placed.append((after, False, item))
        # On a CPU a call that raises leaves its inputs as they were, since the reference may run next.
        for update in self._updates_in_order():
            reads = self._group((update,)).reads
            after = max(checked, last_read.get(storage.overwrites[update], -1), *(written.get(b, -1) for b in reads))
            last_read.update({buffer: max(after, last_read.get(buffer, -1)) for buffer in reads})
            placed.append((after, True, update))
        return [item for _, _, item in sorted(placed, key=lambda entry: entry[:2])]

    def _early(self) -> set[Lazy]:
        """A check goes before as many updates as it can, and so does whatever it needs."""
        storage = self._storage
        early, pending = set(storage.copies), [check for check in self._checks if check in storage.realized]
        makers = {buffer: tensor for tensor, buffer in storage.realized.items() if tensor not in storage.overwrites}
        while pending:
            early.add(tensor := pending.pop())
            if storage.overwrites:
                pending += [makers[b] for b in self._group((tensor,)).reads if b in makers and makers[b] not in early]
        return early

    def _updates_in_order(self) -> list[Lazy]:
        """Puts each update after those that read what it overwrites. In a cycle, such as a swap, one needs a copy."""
        storage = self._storage
        targets = {storage.overwrites[update]: update for update in storage.updates}
        later = {
            u: [targets[b] for b in self._group((u,)).reads if targets.get(b, u) is not u] for u in storage.updates
        }
        waits = Counter(update for updates in later.values() for update in updates)
        order = [update for update in storage.updates if not waits[update]]
        for update in order:
            waits.subtract(later[update])
            order += [other for other in later[update] if not waits[other]]
        if stuck := [update for update in storage.updates if waits[update] and later[update]]:
            raise MustRealizeError(storage.updates[stuck[0]])
        return order

    def _iterations(self, tensor: Lazy) -> tuple[bool, Shape]:
        """Tensors can share a nest if this is the same for them."""
        if tensor.scatter and tensor in self._storage.overwrites:
            return True, tensor.scatter.values.shape
        return False, tensor.shape

    def _near(self, steps: Sequence[Step]) -> Iterator[tuple[int, Group, bool]]:
        """Yields the latest groups with their places, and whether no extern call has come since."""
        calls = 0
        for at in reversed(range(max(len(steps) - NEAR_STEPS, 0), len(steps))):
            if isinstance(step := steps[at], Group):
                yield at, step, not calls
            elif (calls := calls + 1) > NEAR_CALLS:
                return

    def _join(self, steps: list[Step], tensor: Lazy) -> bool:
        """Adds the tensor to the latest nest of its shape that it gains from, and returns whether it could."""
        alone, storage = self._group((tensor,)), self._storage
        for at, step, is_adjacent in self._near(steps):
            if self._iterations(step.members[0]) != self._iterations(tensor) or not self._pays(
                step, alone, is_adjacent
            ):
                continue
            if tensor.scan_dim is not None or step.built.nest.scan or not self._can_overwrite(steps[at:], alone):
                return False
            # Updates are stored last, when all that needs the old values has been.
            members = sorted((*step.members, tensor), key=lambda member: member in storage.updates)
            return self._regroup(steps, at, tuple(members), alone)
        return False

    def _can_overwrite(self, steps: Sequence[Step], alone: Group) -> bool:
        """Returns whether the first of these steps may write the tensor, if that is written over another."""
        (tensor,) = alone.members
        if not (old := self._storage.overwrites.get(tensor)):
            return True
        if tensor not in self._storage.updates:
            is_needed = any(old in (*step.reads, *step.writes) for step in steps)
            return not is_needed and set(steps[0].writes).isdisjoint(alone.reads)
        may_fail = self._on_cpu and any(step.may_raise for step in steps)
        return not may_fail and not any(old in step.reads for step in steps[1:])

    def _pays(self, step: Group, alone: Group, is_adjacent: bool) -> bool:
        if step.built.reductions & alone.built.reductions:
            return True
        # Unrelated nests save a launch on a GPU. On a CPU they save only the overhead of short rows.
        both_reduce = step.built.reductions and alone.built.reductions and not alone.may_raise
        if is_adjacent and _are_laid_alike(step, alone) and (both_reduce or not self._on_cpu):
            return True
        least = 0 if is_adjacent else alone.members[0].example_size // 2
        shared = set(alone.reads) & {*step.reads, *step.writes}
        return any(product(buffer.shape).example >= least for buffer in shared)

    def _join_columns(self, steps: list[Step], tensor: Lazy) -> bool:
        """Joins column sums with a nest that walks along the same rows, such as a norm's weight gradient with its input
        gradient. Either may come first."""
        alone = self._group((tensor,))
        if tensor in self._storage.overwrites:
            return False
        for at, step, _ in self._near(steps):
            if bool(tensor.column_sums) == bool(step.members[0].column_sums) or step.built.nest.scatters:
                continue
            members = (*step.members, tensor) if tensor.column_sums else (tensor, *step.members)
            shared = set(alone.reads) & {*step.reads, *step.writes}
            saves_a_pass = any(2 * product(buffer.shape).example >= members[0].example_size for buffer in shared)
            if saves_a_pass and self._regroup(steps, at, members, alone):
                return True
        return False

    def _join_rows(self, steps: list[Step], tensor: Lazy) -> bool:
        """Joins a tensor with a nest of another shape, where one of the two has an element for each row of the other.

        That saves a pass if both need the same reduction, or if one needs the other's result.
        """
        if tensor.scan_op or tensor.column_sums or tensor in self._storage.overwrites:
            return False
        alone = self._group((tensor,))
        for at, step, _ in self._near(steps):
            # A norm's saved mean comes before its result, and opens the way for that to join what it normalises.
            is_producer = _reduces_persistent_rows(alone) and step.built.nest.is_pointwise and step.built.nest.is_plain
            if not (step.built.reductions or is_producer) or step.built.nest.scan or step.members[0].column_sums:
                continue
            if step.built.reductions & alone.built.reductions or set(step.writes) & set(alone.reads):
                first, *others = sorted((*step.members, tensor), key=lambda member: -member.example_size)
                # The rows of a column reduction would be read with a stride, and mostly by too few tasks.
                is_along = not step.built.nest.column or first is not tensor or _has_many_whole_rows(step)
                if is_along and self._regroup(steps, at, (first, *others), alone):
                    return True
                if step.built.reductions:
                    return False
        return False

    def _regroup(self, steps: list[Step], at: int, members: tuple[Lazy, ...], alone: Group) -> bool:
        step = steps[at]
        assert isinstance(step, Group)
        if len(members) > MOST_MEMBERS or {b for later in steps[at + 1 :] for b in later.writes} & set(alone.reads):
            return False
        if self._loses_epilogue(step, alone) or self._loses_epilogue(alone, step):
            return False
        try:
            steps[at] = self._group(members)
        except MustRealizeError:
            return False
        return True

    def _loses_epilogue(self, group: Group, other: Group) -> bool:
        """A template kernel takes in a pointwise nest that alone reads its result, and a nest has one template."""
        if not (own := self._hosts_of(group) - set(other.reads)):
            return False
        nest = other.built.nest
        fits = nest.is_plain and nest.is_pointwise and _are_laid_alike(group, other)
        return not fits or bool(self._hosts_of(other) - own - set(group.reads))

    def _hosts_of(self, group: Group) -> set[Buffer]:
        nest = group.built.nest
        if not (nest.is_plain and nest.is_pointwise):
            return set()
        place, count = nest.stores[0].offset, product(nest.writes[0].shape)
        loads = [node for node in nest.nodes if node.op == "load" and node.attr in self._hosts]
        whole = {node.attr for node in loads if product(node.attr.shape) == count}
        return whole - {node.attr for node in loads if node.indices != (place,)}

    def _group(self, members: tuple[Lazy, ...]) -> Group:
        realized, overwrites = self._storage.realized, self._storage.overwrites
        known = self._groups.get(members)
        if known and all(tensor not in realized or tensor in members for tensor in known.built.inlined):
            return known
        if self._iterations(members[0])[0]:
            built = build_scatter([(t.scatter, overwrites[t], realized[t]) for t in members if t.scatter], realized.get)
        else:
            built = build_nest({tensor: realized[tensor] for tensor in members}, realized.get, overwrites)
        self._groups[members] = Group(members, built, any(member in self._checks for member in members))
        return self._groups[members]


def _reduces_persistent_rows(group: Group) -> bool:
    """A longer row's values would be computed again in each loop over it."""
    nest, (tensor,) = group.built.nest, group.members
    lengths = [loop.length.fixed for loop in nest.inner_loops if loop.reductions]
    is_along_rows = bool(lengths) and not nest.column and not tensor.per_chunk
    return is_along_rows and all(length and length <= Schedule().resident for length in lengths)


def _has_many_whole_rows(group: Group) -> bool:
    """A norm over an image's channels has one for each pixel."""
    is_split = any(reduction.per_chunk or reduction.combines_chunks for reduction in group.built.reductions)
    return not is_split and size(group.built.nest.outer).example >= MANY_ROWS


def _are_laid_alike(a: Group, b: Group) -> bool:
    return a.built.nest.scatters or _layout(a.writes[0]) == _layout(b.writes[0])


def _layout(buffer: Buffer) -> list[int]:
    return sorted((axis for axis, n in enumerate(buffer.shape) if n != ONE), key=lambda k: -buffer.strides[k].example)
