"""`table`: trains the runs that a comparison lacks, and collects their results."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from etils import epath

from coconut_jax.data.memory import AnyDataset, Dataset, InMemory, to_dataset
from coconut_jax.data.options import DataOptions
from coconut_jax.data.sources import list_data_flags, require_dataset_exists
from coconut_jax.data.tasks.named import NAMED_DATASETS, get_dataset_title
from coconut_jax.methods.catalog import BUILT_IN_METHODS, find_method
from coconut_jax.methods.settings import Settings
from coconut_jax.run.directory import RunDirectory
from coconut_jax.run.flags import choose_default_preset, make_run_name
from coconut_jax.run.questions import read_training_hashes
from coconut_jax.run.results import Results
from coconut_jax.run.train import train
from coconut_jax.run.trained_on import NO_HASHES, TrainingHashes
from coconut_jax.runtime import devices, plotting, storage
from coconut_jax.runtime.console import log_message
from coconut_jax.runtime.errors import CoconutError, DivergenceError, look_up, summarize_error
from coconut_jax.runtime.public import public_api
from coconut_jax.tools.comparison import outputs, transfer
from coconut_jax.tools.comparison.cells import Cell, list_cells, parse_list, parse_sweeps
from coconut_jax.tools.comparison.differences import Entry, compare_entries
from coconut_jax.tools.comparison.rows import (
    FailedRow,
    TableRow,
    summarize_prompting,
    summarize_runs,
)
from coconut_jax.tools.comparison.scored_run import ScoredRun, read_prompted_run, read_trained_run
from coconut_jax.tools.prompting.methods import PROMPTING_METHODS
from coconut_jax.tools.prompting.prompt import DEFAULT_MODEL, make_directory_name, prompt
from coconut_jax.training.presets import get_preset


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
    reference: str | None = None,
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
        methods: Methods of `train` or `prompt`. By default, all that are built into `train`.
        datasets: Names or paths. In Python, also a dictionary from a name to examples in memory.
        seeds: Such as "0,1,2".
        sweep: Settings or options and their values, as "layers=2,4;learning_rate=1e-4,3e-4" or as a
            dictionary. Every combination is trained. In a string, a value with commas is enclosed
            in brackets or quotes, as in "layer_order=[0,1],[0,1,0,1]".
        thoughts_per_step: Shorthand for a sweep of that setting.
        reference: The method that each row's difference is from. By default, the first of
            `methods`. Of a sweep, its best row on validation is used.
        preset: "paper", "small" or "tiny". By default, "tiny" on a CPU and "paper" elsewhere.
        workdir: The directory for the runs, the table and its plots.
        figure_format: "pdf" or "svg" for the plots, besides PNG.
        prompt_model: The model for the prompting methods among `methods`.
        flags: As for `train`. Each is passed to every run that uses it.

    Example:
        result = coconut_jax.table(methods=["cot", "coconut"], sweep={"batch_size": [16, 32]})
        print([(row["method"], row["value"], row["accuracy"]) for row in result["rows"]])
    """
    methods, seeds = parse_list("methods", methods, str), parse_list("seeds", seeds, int)
    sweeps = parse_sweeps(sweep, thoughts_per_step, flags, methods)
    reference = look_up("reference", reference or methods[0], {x: x for x in methods})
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
    cells = {str(x): list_cells(str(x), methods, preset, flags, sweeps) for x in sources}
    used_names = {
        name for cell in itertools.chain(*cells.values()) for name in cell.flags | cell.swept_values
    }
    for name in (*flags, *sweeps):
        if name not in used_names:
            raise CoconutError(f"--{name} would have no effect on {', '.join(methods)}. Drop it.")
    axis = next(reversed(sweeps), None)  # The last swept setting is the sweep plot's x-axis.
    directory = outputs.open_output_directory(storage.resolve_path(workdir), axis, formats)

    entries: list[Entry] = []
    transfer_entries: list[Entry] = []
    failures: list[FailedRow] = []
    trained_on = dict.fromkeys(map(str, sources), NO_HASHES)
    for dataset in sources:
        data_flags = {
            name: x
            for name, x in data_options.explicit_flags.items()
            if name in list_data_flags(str(dataset))
        }
        runs = DatasetRuns(dataset, directory.path, seeds, data_flags | {"preset": preset})
        for cell in cells[str(dataset)]:
            method, swept_values = cell.method, cell.label_values
            if method in PROMPTING_METHODS:
                model = prompt_model or DEFAULT_MODEL
                entries.append(runs.prompt_seeds(cell, model, trained_on[str(dataset)]))
                continue
            try:
                results = runs.train_seeds(cell)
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
            entry, *others = runs.summarize_cell(cell, swept, results, data_options.local_files)
            entries.append(entry)
            transfer_entries += others
    entries.sort(
        key=lambda x: (list(trained_on).index(x.row["dataset"]), methods.index(x.row["method"]))
    )
    entries += sorted(transfer_entries, key=lambda entry: entry.row["dataset"])
    rows = compare_entries(entries, reference)
    files = outputs.write_comparison(rows, failures, preset, directory, formats)
    return Comparison(preset=preset, rows=rows, failures=failures, files=files)


@dataclasses.dataclass
class DatasetRuns:
    """Trains or prompts the cells of one data set, in subdirectories of `directory`.

    Attributes:
        flags: The preset and the data flags, which all cells share.
        results: Those of each run so far, by its name.
    """

    dataset: Dataset
    directory: epath.Path
    seeds: Sequence[int]
    flags: dict[str, Any]
    results: dict[str, Results] = dataclasses.field(default_factory=dict)

    def train_seeds(self, cell: Cell) -> list[Results]:
        """Returns each seed's results. The source of `cell` must have been trained before."""
        if cell.source and self._make_name(cell.source, self.seeds[-1]) not in self.results:
            raise DivergenceError(f"The {cell.source.method} run that it continues diverged.")
        return [self._train_seed(cell, seed) for seed in self.seeds]

    def summarize_cell(
        self, cell: Cell, swept: str | None, results: Sequence[Results], local_files: str | None
    ) -> list[Entry]:
        """Returns the entry of `results` and, after GSM8k, one for each transfer set."""
        sweep = cell.method, cell.source and cell.source.method

        def create_entry(test_set: str | None, runs: Sequence[ScoredRun]) -> Entry:
            row = summarize_runs(
                str(self.dataset), swept, cell.label_values, self.seeds, runs, test_set
            )
            return Entry(row, runs, sweep)

        entry = create_entry(None, list(map(read_trained_run, results)))
        if not (entry.row["complete"] and transfer.is_gsm8k(results[0])):
            return [entry]
        scores, notes = transfer.score_transfer(results, local_files)
        entry.row["notes"] += notes
        return [entry, *itertools.starmap(create_entry, scores.items())]

    def prompt_seeds(self, cell: Cell, model: str, exclude: TrainingHashes) -> Entry:
        flags: dict[str, Any] = self.flags | cell.flags | {"method": cell.method, "model": model}
        runs = []
        for seed in self.seeds:
            name = make_directory_name(str(self.dataset), cell.method, model, seed)
            log_message(f"\nPrompting: {name}")
            flags |= {"seed": seed, "workdir": self.directory / name}
            results = prompt(self.dataset, split="test", exclude=exclude, **flags)
            runs.append(read_prompted_run(results, flags["preset"]))
        return Entry(summarize_prompting(str(self.dataset), self.seeds, runs), runs, cell.method)

    def _train_seed(self, cell: Cell, seed: int) -> Results:
        name, flags = self._make_name(cell, seed), self.flags | cell.flags | cell.swept_values
        if cell.source:
            source = self.results[self._make_name(cell.source, seed)]
            flags["init_from"] = source["workdir"]
            # A source that was resumed or extended is another model, and so gets another run.
            name += f"-from-{source['method']}-step{source['checkpoint']['step']}"
            name += _format_name_suffixes(cell.source.swept_values)
        if find_method(cell.method).continues_run and not flags.get("max_new_tokens"):
            # A run and its continuation must have the same decoding limit.
            flags["max_new_tokens"] = RunDirectory(flags["init_from"]).read_config().decode_limit
            name += _format_name_suffix("max_new_tokens", flags["max_new_tokens"])
        log_message(f"\nTraining: {name}")
        self.results[name] = train(
            self.dataset, workdir=self.directory / name, method=cell.method, seed=seed, **flags
        )
        return self.results[name]

    def _make_name(self, cell: Cell, seed: int) -> str:
        settings = Settings(cell.method, self.flags["preset"], seed)
        return make_run_name(self.dataset, settings) + _format_name_suffixes(cell.swept_values)


def _format_name_suffixes(swept_values: Mapping[str, Any]) -> str:
    return "".join(itertools.starmap(_format_name_suffix, swept_values.items()))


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
        datasets = parse_list("datasets", argument, str)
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
