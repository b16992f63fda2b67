"""Keeps native optimizers in line with a PyTorch optimizer's groups and state, which a program may
change at any time.

`optimizer.state` always has the truth. Each parameter gets a *slot* at its first gradient, which
takes over whatever the state has for it. If a change is more than the native optimizers can follow,
the state becomes plain tensors again, and new slots take those over.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeVar

import torch

from ..rules import StateDict
from . import choices, layout
from .choices import AVERAGE_STEPS
from .engine import Engine, NativeGroup, Outdated, native_options
from .layout import Layout
from .slot import Slot
from .watched import Entries, Loaded, State, Watch

_Result = TypeVar("_Result")


class Owner(Protocol):
    """What a binding needs of its optimizer."""

    state: Any
    param_groups: list[StateDict]
    options: StateDict

    def setting_names(self, group: StateDict) -> Collection[str]: ...
    def rule_of(self, index: int, dtype: torch.dtype) -> tuple[str, StateDict]: ...


def plain(value: Any) -> Any:
    """A setting that later changes in place cannot reach. A tensor on a GPU is waited for."""
    if isinstance(value, tuple | list):
        return [plain(own) for own in value]
    return value.item() if isinstance(value, torch.Tensor) else value


def _name(group: int, position: int) -> str:
    return f"parameter {position} of group {group}"


def label_of(groups: list[StateDict], group: int, position: int) -> str:
    names = groups[group].get("param_names", ())
    return repr(names[position]) if position < len(names) else _name(group, position)


class Binding:
    def __init__(self) -> None:
        self.engines: dict[object, Engine] = {}
        #: Each slot and its engine, by the id of the parameter.
        self.slots: dict[int, tuple[Engine, Slot]] = {}
        self._watch = Watch()
        self._state: State | None = None
        #: The parameters of each group, and what its native groups were last told.
        self._members: list[list[torch.Tensor]] = []
        self._settings: list[list[Any]] = []
        #: The group and the position of each parameter that has no slot, by its id.
        self._waiting: dict[int, tuple[int, int]] = {}
        #: The group of each parameter that has a slot.
        self._groups: dict[int, int] = {}
        #: What all slots watch, in one list.
        self._watched: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def renewing(self, owner: Owner, work: Callable[[], _Result]) -> _Result:
        """Do `work`, which changes nothing until it is past any `Outdated`."""
        try:
            try:
                return work()
            except Outdated:
                self.release(owner.state)
                return work()
        except ValueError as error:
            message = str(error)
            for index, group in enumerate(owner.param_groups):
                for position, name in enumerate(group.get("param_names", ())):
                    message = message.replace(f'"{_name(index, position)}"', repr(name))
            error.args = (message,)
            raise

    def release(self, state: Mapping[torch.Tensor, Any]) -> None:
        """Turn the state into plain tensors, and close the native optimizers."""
        for engine in self.engines.values():
            with engine.device.in_order():
                for slot in engine.slots:
                    entries = state.get(slot.parameter)
                    if entries and not isinstance(entries, Loaded):
                        tensors = slot.exported(entries)
                        entries.clear()
                        entries.update(tensors)
                    if slot.entries is not None:
                        slot.entries.hidden = []
            engine.close()
        self.engines.clear()
        self.slots.clear()
        self._members.clear()
        self._settings.clear()
        self._waiting.clear()
        self._groups.clear()
        self._watched, self._addresses = [], []

    def follow(self, owner: Owner, among: Collection[torch.Tensor] | None = None) -> None:
        """Catch up with `owner`, and give a slot to each parameter that has a gradient or state.

        If the parameters that have new gradients are known, they are `among` these.
        """
        self._follow_members(owner)
        self._follow_settings(owner)
        if owner.state is not self._state:
            owner.state = self._state = State(self._watch, owner.state)
            self._watch.has_seen_change = True
        if list(map(torch.Tensor.data_ptr, self._watched)) != self._addresses:
            self._watch.has_seen_change = True
        changed = self._changed_slots(owner) if self._watch.has_seen_change else []
        new = self._new_slots(owner, among)
        self._take_state(owner, changed, new)

    def _follow_members(self, owner: Owner) -> None:
        if len(owner.param_groups) < len(self._members):
            raise Outdated
        for group, known in zip(owner.param_groups, self._members, strict=False):
            now = group["params"]
            if len(now) != len(known) or not all(map(operator.is_, now, known)):
                raise Outdated
        for index in range(len(self._members), len(owner.param_groups)):
            members = list(owner.param_groups[index]["params"])
            places = {id(own): (index, position) for position, own in enumerate(members)}
            for position, parameter in enumerate(members):
                is_known = id(parameter) in self._waiting or id(parameter) in self.slots
                if is_known or places[id(parameter)] != (index, position):
                    label = label_of(owner.param_groups, index, position)
                    raise ValueError(f"the optimizer has {label} twice")
            self._waiting |= places
            self._members.append(members)
            self._settings.append([])

    def _follow_settings(self, owner: Owner) -> None:
        for index, group in enumerate(owner.param_groups):
            settings = [plain(group.get(name)) for name in owner.setting_names(group)]
            settings.append(choices.of_group(owner.options, group))
            known = self._settings[index]
            if settings == known:
                continue
            if known and settings[-1] != known[-1]:
                raise Outdated
            for engine in self.engines.values():
                for dtype in layout.TYPE_NAMES:
                    if own := engine.groups.get((index, dtype)):
                        engine.change(own, *owner.rule_of(index, dtype))
            self._settings[index] = settings

    def _changed_slots(self, owner: Owner) -> list[tuple[Engine, Slot]]:
        """The slots whose state the program has replaced. Their precision must still fit that."""
        changed = []
        for engine, slot in self.slots.values():
            entries = owner.state.get(slot.parameter)
            if slot.is_unchanged(entries):
                continue
            index = self._groups[id(slot.parameter)]
            group = engine.groups[index, slot.layout.dtype]
            engine.weights_of(slot)
            is_ours = entries is slot.entries or not entries or slot.hidden_by(entries)
            chosen = self._choices(owner, index, group, slot.parameter)
            if not is_ours and chosen != slot.choices:
                raise Outdated
            changed.append((engine, slot))
        return changed

    def _choices(
        self, owner: Owner, index: int, group: NativeGroup, parameter: torch.Tensor
    ) -> StateDict:
        return choices.completed(
            choices.of_group(owner.options, owner.param_groups[index]),
            parameter.dtype,
            owner.state.get(parameter) or {},
            takes_bf16=group.takes_bf16,
        )

    def _new_slots(
        self, owner: Owner, among: Collection[torch.Tensor] | None
    ) -> list[tuple[Engine, Slot]]:
        keys = self._waiting.keys() if among is None else self._waiting.keys() & map(id, among)
        by_engine = defaultdict(list)
        for index, position in sorted(self._waiting[key] for key in keys):
            parameter = self._members[index][position]
            has_state = self._watch.has_seen_change and parameter in owner.state
            # An average moves in each step, also before its parameter's first gradient.
            has_average = "average" in self._settings[index][-1] and parameter.requires_grad
            is_needed = (has_state and bool(owner.state[parameter])) or has_average
            # A parameter on the meta device has no memory yet, so its state stays as it is.
            if parameter.grad is not None or (is_needed and not parameter.is_meta):
                engine, slot, group = self._slot_for(owner, index, position)
                by_engine[engine].append((slot, _name(index, position), group, index))
        new = []
        for engine, slots in by_engine.items():
            with engine.device.in_order():
                engine.add([(slot, name, group) for slot, name, group, _ in slots])
            # Until a slot has taken its state, each later call finds it changed.
            self._watch.has_seen_change = True
            for slot, _, _, index in slots:
                del self._waiting[id(slot.parameter)]
                self.slots[id(slot.parameter)] = (engine, slot)
                self._groups[id(slot.parameter)] = index
                new.append((engine, slot))
        return new

    def _slot_for(
        self, owner: Owner, index: int, position: int
    ) -> tuple[Engine, Slot, NativeGroup]:
        parameter = self._members[index][position]
        label = label_of(owner.param_groups, index, position)
        layout.check(label, parameter)
        if parameter.grad is not None:
            layout.check(f"the gradient of {label}", parameter.grad)
        spread = Layout.of(parameter, is_elementwise=False)
        axes = spread.sharded_axes()
        key = (spread.place, spread.mesh if axes else None, axes)
        if key not in self.engines:
            process_groups = [spread.mesh.get_group(axis) for axis in axes]
            self.engines[key] = Engine(spread.place, process_groups, native_options(owner.options))
        engine = self.engines[key]
        rule, settings = owner.rule_of(index, spread.dtype)
        with engine.device.in_order():
            group = engine.group((index, spread.dtype), rule, settings)
        if (axes or layout.is_flat_shard(parameter)) and not group.is_elementwise:
            raise ValueError(
                f"{label} is sharded over the ranks, and the rule {rule} needs whole tensors: "
                "give it a rule such as AdamW, or use DDP"
            )
        own = Layout.of(parameter, is_elementwise=group.is_elementwise)
        chosen = self._choices(owner, index, group, parameter)
        return engine, Slot(parameter, label, rule, own, chosen), group

    def _take_state(
        self, owner: Owner, changed: list[tuple[Engine, Slot]], new: list[tuple[Engine, Slot]]
    ) -> None:
        taken: list[tuple[Engine, Slot, Mapping[str, Any]]] = []
        for engine, slot in [*changed, *new]:
            entries = owner.state.get(slot.parameter)
            entries = {} if entries is None else entries
            slot.check(entries)
            taken.append((engine, slot, slot.without_aliases(entries, engine.device)))
        fresh = {id(slot) for _, slot in new}
        for engine, slot, entries in taken:
            with engine.device.in_order():
                own = slot.take(entries, self._watch, is_new=id(slot) in fresh)
                if engine.is_within_step and AVERAGE_STEPS in own:
                    # The first piece of this step has counted it for the slots that there were.
                    own[AVERAGE_STEPS].add_(id(slot) in fresh)
            owner.state[slot.parameter] = own
        if taken:
            slots = [slot for _, slot in self.slots.values()]
            self._watched = [own for slot in slots for own in slot.watched]
            self._addresses = [own.data_ptr() for own in self._watched]
        self._watch.has_seen_change = False

    def exported(self, parameter: Any, entries: Any) -> Any:
        """What `state_dict` has for an item of `optimizer.state`."""
        engine, slot = self.slots.get(id(parameter), (None, None))
        if engine is None or slot is None or isinstance(entries, Loaded):
            return dict(entries) if isinstance(entries, Entries) else entries
        with engine.device.in_order():
            return slot.exported(entries)
