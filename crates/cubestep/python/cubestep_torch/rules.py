"""The rules that PyTorch and cubestep both have, and how a parameter group shows which is its."""

from dataclasses import dataclass, field
from typing import Any

from .errors import listed

StateDict = dict[str, Any]

DECOUPLED = "decoupled_weight_decay"
#: The keys of a group that give its parameters, and say how it runs on its device.
NOT_SETTINGS = {"params", "param_names", "name", "foreach", "fused", "capturable", "differentiable"}


@dataclass(frozen=True)
class Rule:
    #: The name of the class in `torch.optim`.
    kind: str
    #: The settings, with the defaults that cubestep gives to those that a file lacks.
    defaults: dict[str, Any]
    #: The arrays, each with the setting that turns it on if there is one.
    arrays: dict[str, str | None]
    #: Further keys that PyTorch's groups have. They tell them from other libraries' namesakes.
    marks: tuple[str, ...] = ("foreach", "differentiable")
    #: Keys that show a group to be another rule's, though it has all of this one's.
    lacks: tuple[str, ...] = ()
    #: The settings that only cubestep has, with their defaults.
    own: dict[str, Any] = field(default_factory=dict)
    counts_steps: bool = True

    def fits(self, group: StateDict) -> bool:
        # The oldest versions of PyTorch have no `maximize`.
        needed = (self.defaults.keys() - {"maximize"}).union(self.marks)
        return needed <= group.keys() and group.keys().isdisjoint(self.lacks)


_COMMON = {"weight_decay": 0.0, "maximize": False}
_BETAS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_ADAM = _BETAS | {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
_MOMENTS: dict[str, str | None] = {"exp_avg": None, "exp_avg_sq": None}
_AMSGRAD = _MOMENTS | {"max_exp_avg_sq": "amsgrad"}

#: The settings of Adam and AdamW.
SETTINGS = tuple(_ADAM)

#: Each rule by its name in a checkpoint. AdamW is a subclass of Adam, so it goes first.
RULES = {
    "adamw": Rule("AdamW", _ADAM | {"weight_decay": 0.01}, _AMSGRAD, marks=()),
    "adam": Rule("Adam", _ADAM, _AMSGRAD, marks=()),
    "sgd": Rule(
        "SGD",
        {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False} | _COMMON,
        {"momentum_buffer": "momentum"},
        marks=(),
        lacks=("betas",),
        counts_steps=False,
    ),
    "rmsprop": Rule(
        "RMSprop",
        {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False} | _COMMON,
        {"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"},
    ),
    "adagrad": Rule(
        "Adagrad",
        {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10} | _COMMON,
        {"sum": None},
    ),
    "adadelta": Rule(
        "Adadelta",
        {"lr": 1.0, "rho": 0.9, "eps": 1e-6} | _COMMON,
        {"square_avg": None, "acc_delta": None},
    ),
    "adamax": Rule(
        "Adamax",
        _BETAS | {"lr": 2e-3} | _COMMON,
        {"exp_avg": None, "exp_inf": None},
        # An older RAdam has all the other keys.
        marks=("foreach", "differentiable", "maximize"),
        lacks=("amsgrad", "momentum_decay", DECOUPLED),
    ),
    "nadam": Rule(
        "NAdam",
        _BETAS | {"lr": 2e-3, "momentum_decay": 4e-3, DECOUPLED: False} | _COMMON,
        _MOMENTS | {"mu_product": None},
    ),
    "radam": Rule(
        "RAdam",
        _BETAS | {DECOUPLED: False} | _COMMON,
        _MOMENTS,
        lacks=("amsgrad", "momentum_decay"),
    ),
    "adafactor": Rule(
        "Adafactor",
        {"lr": 1e-2, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0} | _COMMON,
        {"row_var": None, "col_var": None, "variance": None},
        marks=("foreach",),
    ),
    "muon": Rule(
        "Muon",
        {
            "lr": 1e-3,
            "weight_decay": 0.1,
            "momentum": 0.95,
            "nesterov": True,
            "ns_coefficients": (3.4445, -4.775, 2.0315),
            "eps": 1e-7,
            "ns_steps": 5,
            "adjust_lr_fn": "original",
        },
        {"momentum_buffer": None},
        marks=(),
        own={
            "ns_schedule": [],
            "output_axis": "first",
            "matrix_instructions": True,
            "maximize": False,
        },
        counts_steps=False,
    ),
}
KINDS = ", ".join(rule.kind for rule in RULES.values())


def group_name(index: int, group: StateDict) -> str:
    """A parameter group's own "name", or else "default" for the first and "group1" and so on."""
    return str(group.get("name", f"group{index}" if index else "default"))


def group_names(state_dict: StateDict) -> list[str]:
    names = [group_name(*indexed) for indexed in enumerate(state_dict["param_groups"])]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(
            f'several groups are called {listed(repeated)}: give each its own "name" key, '
            "or pass --groups"
        )
    return names


def family_of(group: StateDict) -> str:
    """The only rule whose keys a group has. That of AdamW is "adam" too."""
    found = [name for name, rule in RULES.items() if name != "adamw" and rule.fits(group)]
    if len(found) > 1:
        kinds = " and of ".join(RULES[name].kind for name in found)
        raise ValueError(f"a group has the settings of {kinds}: remove the keys that you added")
    if not found:
        keys = ", ".join(sorted(map(str, group.keys() - {"params", "param_names"})))
        raise ValueError(f"the optimizer is none of PyTorch's {KINDS}: its settings are {keys}")
    return found[0]


def rule_of(group: StateDict) -> str:
    """The rule of a group of a state dict, which does not name the optimizer's class."""
    if (family := family_of(group)) != "adam":
        return family
    if DECOUPLED in group:
        return "adamw" if group[DECOUPLED] else "adam"
    # Before that key, the two classes differed only in the order of their settings.
    if ",amsgrad,foreach,maximize," in f",{','.join(map(str, group))},":
        return "adamw"
    if group["weight_decay"]:
        raise ValueError(
            f"a group with no {DECOUPLED} may be Adam's or AdamW's: pass --rule adam or "
            "--rule adamw, or in Python give the group that key"
        )
    return "adam"


def with_rule(group: StateDict, rule: str | None) -> StateDict:
    """The group, marked as Adam's or AdamW's unless it says so itself."""
    if rule not in ("adam", "adamw") or DECOUPLED in group or not RULES["adam"].fits(group):
        return group
    return group | {DECOUPLED: rule == "adamw"}


def moments_of(group: StateDict, axes: int = 2) -> list[str]:
    """The names of the arrays that a group keeps for a parameter with so many axes."""
    # Adafactor factors the variance of a matrix, and keeps that of a vector whole.
    unused = ("variance",) if axes >= 2 else ("row_var", "col_var")
    arrays = RULES[family_of(group)].arrays.items()
    return [name for name, key in arrays if name not in unused and (key is None or group[key])]
