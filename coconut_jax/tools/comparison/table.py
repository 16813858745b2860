"""`table`: trains the runs that a comparison lacks, and collects their results."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from etils import epath

from coconut_jax.data.memory import AnyDataset, Dataset, InMemory, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.sources import list_data_flags, require_dataset_exists
from coconut_jax.data.tasks.named import NAMED_DATASETS, get_dataset_title
from coconut_jax.methods.catalog import (
    BUILT_IN_METHODS,
    REINFORCEMENT_METHODS,
    get_all_option_types,
    list_method_names,
)
from coconut_jax.methods.settings import Settings
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.questions import read_training_hashes
from coconut_jax.run.results import Results
from coconut_jax.run.train import choose_default_preset, make_run_name, train
from coconut_jax.run.trained_on import NO_HASHES
from coconut_jax.runtime import devices, plotting, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, DivergenceError, look_up, summarize_error
from coconut_jax.runtime.flags import check_type, parse_value
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.comparison import outputs, transfer
from coconut_jax.tools.comparison.rows import (
    FailedRow,
    TableRow,
    summarize_prompting,
    summarize_runs,
)
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS
from coconut_jax.tools.prompting.prompt import DEFAULT_MODEL, make_directory_name, prompt
from coconut_jax.training.presets import get_preset, select_used_flags

UNSWEEPABLE_SETTINGS = ("method", "preset", "seed")
POLICY_METHOD = "coconut"  # Without `init_from`, grpo continues the table's run of this method.

Sweeps = dict[str, list[Any]]  # Each setting's values.


class Cell(NamedTuple):
    """The flags and the swept values that the runs of one row use."""

    flags: dict[str, Any]
    swept_values: dict[str, Any]

    @property
    def all_flags(self) -> dict[str, Any]:
        return self.flags | self.swept_values


class Comparison(TypedDict):
    preset: str
    rows: list[TableRow]
    failures: list[FailedRow]
    files: list[str]


@public_api
def table(
    *,
    methods: str | Sequence[str] = BUILT_IN_METHODS,
    datasets: str | Sequence[str | Path] | Mapping[str, AnyDataset] = ("prosqa",),
    seeds: str | int | Sequence[int] = (0,),
    sweep: str | Mapping[str, Sequence[Any]] | None = None,
    thoughts_per_step: str | int | Sequence[int] = (),
    preset: str | None = None,
    workdir: str | Path = "runs/table",
    figure_format: str = "png",
    prompt_model: str | None = None,
    **flags: Any,
) -> Comparison:
    """Trains every method on every data set with every seed, and compares them.

    Finished runs are skipped, and others resume. A list may also be a string with commas. Runs on
    GSM8k are scored on SVAMP, GSM-Hard and MultiArith too.

    Args:
        datasets: Names or paths. For examples in memory, a dictionary from a name to each.
        sweep: Settings or options and their values, as "layers=2,4;learning_rate=1e-4,3e-4" or as a
            dictionary. Every combination is trained.
        thoughts_per_step: Shorthand for a sweep of that setting.
        workdir: The directory for the runs, the table and its plots.
        figure_format: "pdf" or "svg" for the plots, besides PNG.
        prompt_model: The model for the prompting methods among `methods`.
        flags: As for `train`. Each is passed to every run that uses it.

    Example:
        result = coconut_jax.table(methods=["cot", "coconut"], sweep={"batch_size": [16, 32]})
        print([(row["method"], row["value"], row["accuracy"]) for row in result["rows"]])
    """
    methods, seeds = _parse_list("methods", methods, str), _parse_list("seeds", seeds, int)
    sweeps = _parse_sweeps(sweep, thoughts_per_step, flags, methods)
    formats = plotting.list_formats(figure_format)
    with devices.use_mesh():
        preset = preset or choose_default_preset()
    data_options, flags = DataOptions.split_flags(flags)
    if prompt_model and not PROMPTING_METHODS.keys() & set(methods):
        raise CoconutError("--prompt_model would have no effect on these methods. Drop it.")
    sources = _parse_datasets(datasets, data_options)
    # Every value is validated before the first run, which may take hours.
    for seed in seeds:
        Settings(seed=seed)
    cells = {
        (str(dataset), method): _list_cells(str(dataset), method, preset, flags, sweeps)
        for dataset, method in itertools.product(sources, methods)
    }
    for dataset_name, method in cells:
        if method in REINFORCEMENT_METHODS and "init_from" not in {*flags, *sweeps}:
            cells[dataset_name, method] = _list_continuation_cells(cells, dataset_name, method)
    used_names = {name for group in cells.values() for cell in group for name in cell.all_flags}
    for name in (*flags, *sweeps):
        if name not in used_names:
            raise CoconutError(f"--{name} would have no effect on {', '.join(methods)}. Drop it.")
    axis = next(reversed(sweeps), None)  # The last swept setting is the sweep plot's x-axis.
    directory = outputs.open_output_directory(storage.resolve_path(workdir), axis, formats)

    rows: list[TableRow] = []
    transfer_rows: list[TableRow] = []
    failures: list[FailedRow] = []
    trained_on = dict.fromkeys(map(str, sources), NO_HASHES)
    # GRPO follows the runs that it continues. Prompting comes last, so that it can leave out the
    # questions that the runs trained on.
    for dataset, method in itertools.product(
        sources, sorted(methods, key=lambda x: (x in PROMPTING_METHODS, x in REINFORCEMENT_METHODS))
    ):
        run_flags = {
            name: x
            for name, x in data_options.explicit_flags.items()
            if name in list_data_flags(str(dataset))
        }
        run_flags |= {"method": method, "preset": preset}
        if method in PROMPTING_METHODS:
            run_flags |= cells[str(dataset), method][0].flags
            run_flags |= {
                "model": prompt_model or DEFAULT_MODEL,
                "exclude": trained_on[str(dataset)],
            }
            rows.append(_prompt_seeds(dataset, directory.path, seeds, run_flags))
            continue
        for cell_flags, swept_values in cells[str(dataset), method]:
            try:
                results = _train_seeds(
                    dataset, directory.path, seeds, run_flags | cell_flags, swept_values
                )
            except DivergenceError as error:
                log_message(reason := summarize_error(error))
                title = get_dataset_title(str(dataset), get_preset(preset).toy_data, data_options)
                failures.append(
                    FailedRow(
                        dataset=str(dataset),
                        title=title,
                        method=method,
                        settings=swept_values,
                        error=reason,
                    )
                )
                continue
            trained_on[str(dataset)] = read_training_hashes(RunDirectory(results[0]["workdir"]))
            swept = axis if axis in swept_values else None
            rows.append(summarize_runs(str(dataset), swept, swept_values, seeds, results))
            if rows[-1]["complete"] and transfer.is_gsm8k(results[0]):
                scores, notes = transfer.score_transfer(results, data_options.local_files)
                rows[-1]["notes"] += notes
                transfer_rows += [
                    summarize_runs(str(dataset), swept, swept_values, seeds, transfer_results, name)
                    for name, transfer_results in scores.items()
                ]
    rows.sort(
        key=lambda row: (list(trained_on).index(row["dataset"]), methods.index(row["method"]))
    )
    rows += sorted(transfer_rows, key=lambda row: row["dataset"])
    files = outputs.write_comparison(rows, failures, preset, directory, formats)
    return Comparison(preset=preset, rows=rows, failures=failures, files=files)


def _train_seeds(
    dataset: Dataset,
    directory: epath.Path,
    seeds: Sequence[int],
    flags: dict[str, Any],
    swept_values: dict[str, Any],
) -> list[Results]:
    results, suffix = [], "".join(itertools.starmap(_format_name_suffix, swept_values.items()))
    for seed in seeds:
        name = make_run_name(dataset, Settings(flags["method"], flags["preset"], seed)) + suffix
        log_message(f"\nTraining: {name}")
        run_flags = flags | swept_values
        if flags["method"] in REINFORCEMENT_METHODS:
            policy_name = make_run_name(dataset, Settings(POLICY_METHOD, flags["preset"], seed))
            run_flags = {"init_from": str(directory / policy_name)} | run_flags
        results.append(train(dataset, workdir=directory / name, seed=seed, **run_flags))
    return results


def _prompt_seeds(
    dataset: Dataset, directory: epath.Path, seeds: Sequence[int], flags: dict[str, Any]
) -> TableRow:
    results = []
    for seed in seeds:
        name = make_directory_name(str(dataset), flags["method"], flags["model"], seed)
        log_message(f"\nPrompting: {name}")
        results.append(prompt(dataset, split="test", seed=seed, workdir=directory / name, **flags))
    return summarize_prompting(str(dataset), flags["preset"], seeds, results)


def _parse_list(flag: str, argument: str | int | Iterable[Any], annotation: Any) -> list[Any]:
    if isinstance(argument, str | int):
        values = [
            parse_value(flag, item.strip(), annotation)
            for item in str(argument).split(",")
            if item.strip()
        ]
    else:
        values = [check_type(flag, item, annotation) for item in argument]
    if not values:
        raise CoconutError(f"--{flag} is empty.")
    return list(dict.fromkeys(values))


def _parse_sweeps(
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
        sweeps[setting] = _parse_list(
            setting, values if isinstance(values, Iterable) else [values], annotation
        )
    return sweeps


def _list_combinations(sweeps: Sweeps) -> list[dict[str, Any]]:
    """Returns every combination of the swept values."""
    return [
        dict(zip(sweeps, values, strict=True)) for values in itertools.product(*sweeps.values())
    ]


def _format_name_suffix(setting: str, value: Any) -> str:
    """Returns a suffix of a run's name. A value that is unsafe in a file name becomes a digest."""
    if setting == "thoughts_per_step":
        return f"-c{value}"
    if not re.fullmatch(r"[\w.+-]{1,40}", text := str(value)):
        text = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"-{setting}-{text}"


def _parse_datasets(argument: Any, data_options: DataOptions) -> list[Dataset]:
    """Returns the data sets, after checking that they exist and accept `data_options`."""
    if isinstance(argument, Mapping):
        datasets = [to_dataset(data, str(name)) for name, data in argument.items()]
    else:
        datasets = _parse_list("datasets", argument, str)
    for dataset in datasets:
        if not isinstance(dataset, InMemory):
            require_dataset_exists(dataset)
        elif dataset.name in NAMED_DATASETS:
            raise CoconutError(f"{dataset.name} is a built-in data set. Give yours another name.")
    names = list(map(str, datasets))
    supported = dict.fromkeys(option for name in names for option in list_data_flags(name))
    data_options.require_supported_flags(supported, ", ".join(names))
    run_names = {make_run_name(dataset, Settings()) for dataset in datasets}
    if not datasets or len(run_names) < len(datasets):
        raise CoconutError("Each of --datasets needs a name of its own, for its run directories.")
    return datasets


def _list_cells(
    dataset: str, method: str, preset: str, flags: dict[str, Any], sweeps: Sweeps
) -> list[Cell]:
    """Returns a cell for each combination of the swept values that `method` uses on `dataset`."""
    if singular := {"method", "seed"} & flags.keys():
        raise CoconutError(f"A table takes --{min(singular)}s, not --{min(singular)}.")
    if method in PROMPTING_METHODS:
        if method in list_method_names():
            raise CoconutError(
                f"{method} is also a prompting method. Register yours by another name."
            )
        names = {"eval_examples", *(["samples"] if method == "self_consistency" else [])}
        return [Cell({name: flags[name] for name in flags.keys() & names}, {})]
    cells = []
    for swept_values in _list_combinations(sweeps):
        used = select_used_flags(preset, dataset, flags | swept_values | {"method": method})
        cell = Cell(
            {name: value for name, value in flags.items() if name in used and name != "samples"},
            {name: value for name, value in swept_values.items() if name in used},
        )
        if cell not in cells:
            cells.append(cell)
    return cells


def _list_continuation_cells(
    cells: Mapping[tuple[str, str], list[Cell]], dataset: str, method: str
) -> list[Cell]:
    """Returns the cells of `method` without the settings that are for the run that it continues."""
    policy_cells = cells.get((dataset, POLICY_METHOD))
    if not policy_cells or policy_cells[0].swept_values:
        raise CoconutError(
            f"{method} needs one run to continue: list {POLICY_METHOD} in --methods and sweep none "
            "of its settings, or pass --init_from."
        )
    dropped_names = set(Settings.get_names()) - {"eval_examples", "dtype"}
    return [
        cell._replace(flags={name: cell.flags[name] for name in cell.flags.keys() - dropped_names})
        for cell in cells[dataset, method]
    ]
