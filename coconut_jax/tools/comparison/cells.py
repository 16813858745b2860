"""Plans the rows of a comparison: which flags and swept values each method's runs get."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from coconut_jax.methods.catalog import (
    find_method,
    get_all_option_types,
    list_method_names,
)
from coconut_jax.methods.settings import Settings
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import check_type, parse_value
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS
from coconut_jax.training.presets import select_used_flags

UNSWEEPABLE_SETTINGS = ("method", "preset", "seed")
DEFAULT_SOURCE_METHOD = "coconut"  # If the table has this method, only its runs are continued.
# A run that continues another has its own recipe, and takes only these of the table's settings.
CONTINUATION_SETTINGS = ("eval_examples", "dtype")
# An item of a comma-separated list. One that is in brackets or in quotes may contain commas.
LIST_ITEM = re.compile(r"""\s*(?:\[(.*?)\]|"(.*?)"|'(.*?)'|([^,]*?))\s*(?:,|\Z)""", re.DOTALL)

Sweeps = dict[str, list[Any]]  # Each setting's values.


class Cell(NamedTuple):
    """What the runs of one row use, on any seed.

    Attributes:
        flags, swept_values: The arguments of `train` or `prompt`.
        source: For a method that continues a run, the cell whose runs these continue.
    """

    method: str
    flags: dict[str, Any]
    swept_values: dict[str, Any]
    source: "Cell | None" = None

    @property
    def label_values(self) -> dict[str, Any]:
        """The values that distinguish this row from the method's other rows."""
        if self.source is None:
            return self.swept_values
        is_default = self.source.method == DEFAULT_SOURCE_METHOD
        source_values = {} if is_default else {"init_from": self.source.method}
        return source_values | self.source.swept_values | self.swept_values


def parse_list(flag: str, argument: str | int | Iterable[Any], annotation: Any) -> list[Any]:
    if isinstance(argument, str | int):
        items = ("".join(groups) for groups in LIST_ITEM.findall(str(argument)))
        values = [parse_value(flag, item, annotation) for item in items if item]
    else:
        values = [check_type(flag, item, annotation) for item in argument]
    if not values:
        raise CoconutError(f"--{flag} is empty.")
    return list(dict.fromkeys(values))


def parse_sweeps(
    argument: Any, thoughts_per_step: Any, flags: Mapping[str, Any], methods: Sequence[str]
) -> Sweeps:
    """Returns the values of each swept setting or option. `argument` is that of `sweep`."""
    annotations = Settings.get_types() | get_all_option_types(methods)
    sweepable = {name: x for name, x in annotations.items() if name not in UNSWEEPABLE_SETTINGS}
    if isinstance(argument, str):
        parts = (part.partition("=") for part in argument.split(";"))
        requested = [(setting.strip().removeprefix("--"), values) for setting, _, values in parts]
    else:
        requested = list((argument or {}).items())
    if thoughts_per_step not in ((), [], ""):
        requested.append(("thoughts_per_step", thoughts_per_step))
    sweeps = {}
    for setting, values in requested:
        if setting in sweeps or setting in flags:
            raise CoconutError(f"The table sweeps {setting}, which no other flag may set.")
        annotation = look_up("setting to sweep", setting, sweepable)
        if setting == "layer_order" and isinstance(values, str):
            _require_enclosed_orders(values)
        sweeps[setting] = parse_list(
            setting, values if isinstance(values, Iterable) else [values], annotation
        )
    return sweeps


def _require_enclosed_orders(text: str) -> None:
    """Refuses "0,1,0,1", which would otherwise be read as several orders of one layer each."""
    if sum(bare_item.isdigit() for *_, bare_item in LIST_ITEM.findall(text)) > 1:
        raise CoconutError(
            f"The layer_order values {text!r} are ambiguous. Enclose each order in brackets, as in "
            "--sweep='layer_order=[0,1],[0,1,0,1]'."
        )


def list_cells(
    dataset: str, methods: Sequence[str], preset: str, flags: dict[str, Any], sweeps: Sweeps
) -> list[Cell]:
    """Returns a cell for each of `methods`, and each combination of the swept values that it uses.

    The cells are in the order in which they must run: each after its source, and prompting last, so
    that it can leave out the questions that the runs trained on.
    """
    if singular := {"method", "seed"} & flags.keys():
        raise CoconutError(f"A table takes --{min(singular)}s, not --{min(singular)}.")
    prompting = [method for method in methods if method in PROMPTING_METHODS]
    continuing = [x for x in methods if x not in prompting and find_method(x).continues_run]
    trained = [method for method in methods if method not in (*prompting, *continuing)]

    def create_cell(method: str, swept_values: dict[str, Any], source: str | None) -> Cell:
        used = set(select_used_flags(preset, dataset, flags | swept_values | {"method": method}))
        if source:
            used -= set(Settings.get_names()).difference(CONTINUATION_SETTINGS)
        return Cell(
            method,
            {name: value for name, value in flags.items() if name in used and name != "samples"},
            {name: value for name, value in swept_values.items() if name in used},
            create_cell(source, swept_values, None) if source else None,
        )

    sources: Sequence[str | None] = [None]
    if continuing and "init_from" not in {*flags, *sweeps}:
        sources = [DEFAULT_SOURCE_METHOD] if DEFAULT_SOURCE_METHOD in trained else trained
    if not sources:
        raise CoconutError(
            f"{continuing[0]} needs a run to continue: list a method of train in --methods, such "
            f"as {DEFAULT_SOURCE_METHOD}, or pass --init_from."
        )
    cells = []
    for (method, source), values in itertools.product(
        [*((method, None) for method in trained), *itertools.product(continuing, sources)],
        itertools.product(*sweeps.values()),
    ):
        cell = create_cell(method, dict(zip(sweeps, values, strict=True)), source)
        if cell not in cells:
            cells.append(cell)
    return cells + [_create_prompting_cell(method, flags) for method in prompting]


def _create_prompting_cell(method: str, flags: Mapping[str, Any]) -> Cell:
    if method in list_method_names():
        raise CoconutError(f"{method} is also a prompting method. Register yours by another name.")
    names = {"eval_examples", *(["samples"] if method == "self_consistency" else [])}
    return Cell(method, {name: flags[name] for name in flags.keys() & names}, {})
