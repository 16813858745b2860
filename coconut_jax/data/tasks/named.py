"""The registry of the datasets that `--dataset` accepts by name. `builders.py` caches them."""

import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from coconut_jax.data.example import SPLITS, Example, Splits
from coconut_jax.data.options import MAX_HOPS, DataOptions
from coconut_jax.data.readers.files import read_examples
from coconut_jax.data.tasks import (
    arithmetic,
    chains,
    multiplication,
    prontoqa,
    prosqa,
    prosqa_balanced,
    prosqa_mixed,
    published,
    routes,
    splits,
    two_people,
)
from coconut_jax.runtime.errors import escape_control_characters


class Resampler(NamedTuple):
    """Regenerates the text of a training example in every epoch."""

    # Takes an example, an RNG and the size to reduce the example to (None for full size).
    resample: Callable[[Example, random.Random, int | None], Example]
    # The example size in each equal part of the first --easy_epochs epochs.
    easy_sizes: tuple[int, ...]


class GeneratedDataset(NamedTuple):
    description: str
    # Takes `tiny` (whether the preset is "tiny") and the data options.
    generate_splits: Callable[[bool, DataOptions], Splits]
    options: tuple[str, ...] = ()
    # Describes the tiny variant in the title of a score. None if there is no tiny variant.
    describe_tiny_variant: Callable[[DataOptions], str] | None = None
    resampler: Resampler | None = None


class PublishedDataset(NamedTuple):
    description: str  # Includes the dataset's authors and licence.
    read_split: Callable[[str, published.Fetch, DataOptions], list[Example]]
    options: tuple[str, ...] = ("local_files",)
    splits: tuple[str, ...] = SPLITS


def _to_split_sizes(*sizes: int) -> dict[str, int]:
    return dict(zip(SPLITS, sizes, strict=True))


def _generate_prosqa(tiny: bool, options: DataOptions) -> Splits:
    sampler = prosqa.sample_tiny if tiny else prosqa.sample_paper
    return prosqa.generate(sampler, _to_split_sizes(17_886, 300, 500))


def _generate_prosqa_balanced(tiny: bool, options: DataOptions) -> Splits:
    hops = range(3, 1 + (options.max_hops or (4 if tiny else 6)))
    sampler = prosqa_balanced.create_sampler(tiny, hops, bool(options.negation))
    return prosqa.generate(sampler, _to_split_sizes(17_886, 300, 2_000))


def _generate_prosqa_mixed(tiny: bool, options: DataOptions) -> Splits:
    return prosqa.generate(
        prosqa_mixed.sample_problem, _to_split_sizes(9_600, 600, 1_000), prosqa_mixed.SEED
    )


def _generate_prosqa_toy(tiny: bool, options: DataOptions) -> Splits:
    return prosqa.generate(
        prosqa_balanced.create_sampler(True, range(1, 5)), _to_split_sizes(6_000, 300, 1_000)
    )


def _generate_chains(tiny: bool, options: DataOptions) -> Splits:
    sampler = chains.create_sampler(range(1, 1 + (options.max_hops or chains.DEFAULT_HOPS)))
    return splits.generate(sampler, _to_split_sizes(40_000, 400, 1_000))


def _create_fixed_size_generator(
    sampler: splits.ExampleSampler, train_size: int
) -> Callable[[bool, DataOptions], Splits]:
    """Returns the split generator of a dataset that has no tiny variant and no options."""
    return lambda tiny, options: splits.generate(sampler, _to_split_sizes(train_size, 300, 1_000))


def _describe_toy_graphs(options: DataOptions) -> str:
    return "toy graphs, not ProsQA"


def _describe_hops(options: DataOptions) -> str:
    return f"{options.hops or 2} hops"


def _describe_terse_hops(options: DataOptions) -> str:
    return f"{_describe_hops(options)}, terse steps"


def _describe_digits(options: DataOptions) -> str:
    return f"{options.digits or 2} digits"


def _generate_prontoqa(tiny: bool, options: DataOptions) -> Splits:
    return prontoqa.generate(options.hops or (2 if tiny else 5), _to_split_sizes(9_000, 200, 800))


def _generate_multiplication(tiny: bool, options: DataOptions) -> Splits:
    test = read_examples(Path(options.test_file).expanduser()) if options.test_file else []
    sizes = _to_split_sizes(17_886, 300, 500) if tiny else _to_split_sizes(808_000, 1_000, 1_000)
    return multiplication.generate(options.digits or (2 if tiny else 4), sizes, test)


def _generate_prontoqa_balanced(tiny: bool, options: DataOptions) -> Splits:
    hops, held_out_sizes = options.hops or (2 if tiny else 5), {"validation": 200, "test": 2_000}
    if not tiny:
        return prontoqa.generate(
            hops, {"train": 9_000} | held_out_sizes, sampler=prontoqa.sample_balanced
        )
    return {  # The tiny model would memorize 9,000 questions.
        **prontoqa.generate(hops, {"train": 27_000}, sampler=prontoqa.sample_terse_and_shorter),
        **prontoqa.generate(hops, held_out_sizes, sampler=prontoqa.sample_terse),
    }


def _define_test_set(name: str, description: str) -> PublishedDataset:
    return PublishedDataset(
        description, functools.partial(published.read_test_set, name), splits=("test",)
    )


NAMED_DATASETS: dict[str, GeneratedDataset | PublishedDataset] = {
    "prosqa": GeneratedDataset(
        "ProsQA from our generator. These are not the authors' examples.",
        _generate_prosqa,
        (),
        _describe_toy_graphs,
    ),
    "prosqa_balanced": GeneratedDataset(
        "ProsQA without its shortcut.",
        _generate_prosqa_balanced,
        ("max_hops", "negation"),
        _describe_toy_graphs,
    ),
    "prosqa_mixed": GeneratedDataset(
        "Full-size ProsQA from our generators, balanced and ordinary.",
        _generate_prosqa_mixed,
        resampler=Resampler(prosqa_mixed.resample_example, prosqa_mixed.EASY_EDGE_COUNTS),
    ),
    "prosqa_toy": GeneratedDataset(
        "Toy graphs in ProsQA's wording, of 1 to 4 hops.", _generate_prosqa_toy
    ),
    "prosqa_official": PublishedDataset(
        "The ProsQA files of Hao et al., 2024 (MIT licence).", published.read_prosqa_official
    ),
    "prontoqa": GeneratedDataset(
        "ProntoQA (Saparov and He, 2023) from our generator.",
        _generate_prontoqa,
        ("hops",),
        _describe_hops,
    ),
    "prontoqa_balanced": GeneratedDataset(
        "ProntoQA without its shortcut.",
        _generate_prontoqa_balanced,
        ("hops",),
        _describe_terse_hops,
    ),
    "chains": GeneratedDataset(
        "The end of one person's chain, among several.", _generate_chains, ("max_hops",)
    ),
    "routes": GeneratedDataset(
        "The first move of a shortest route.",
        _create_fixed_size_generator(routes.sample_example, 6_000),
    ),
    "two_people": GeneratedDataset(
        "The concept that two people share.",
        _create_fixed_size_generator(two_people.sample_example, 6_000),
    ),
    "arithmetic": GeneratedDataset(
        "Chains of 4 operations modulo 7, in the format of GSM8k-Aug.",
        _create_fixed_size_generator(arithmetic.sample_modular_chain, 20_000),
    ),
    "arithmetic_easy": GeneratedDataset(
        "Chains of 3 or 4 operations on integers up to 50.",
        _create_fixed_size_generator(arithmetic.sample_integer_chain, 20_000),
    ),
    "gsm8k": PublishedDataset(
        "GSM8k, of Cobbe et al., 2021 (MIT licence).",
        published.read_gsm8k,
        ("local_files", "sentences"),
    ),
    "gsm8k_aug": PublishedDataset(
        "GSM8k-Aug, of Deng et al., 2023 (MIT licence).", published.read_gsm8k_aug
    ),
    "multiplication": GeneratedDataset(
        "Long multiplication, in the text of Deng et al.",
        _generate_multiplication,
        ("digits", "test_file"),
        _describe_digits,
    ),
    "svamp": _define_test_set("svamp", "SVAMP, of Patel et al., 2021 (MIT licence)."),
    "gsm_hard": _define_test_set("gsm_hard", "GSM-Hard, of Gao et al., 2022 (Apache-2.0 licence)."),
    "multiarith": _define_test_set(
        "multiarith", "MultiArith, of Roy and Roth, 2015 (Apache-2.0 licence)."
    ),
}


def has_tiny_variant(name: str) -> bool:
    return (
        isinstance(dataset := NAMED_DATASETS.get(name), GeneratedDataset)
        and dataset.describe_tiny_variant is not None
    )


def get_resampler(name: str) -> Resampler | None:
    return (
        dataset.resampler
        if isinstance(dataset := NAMED_DATASETS.get(name), GeneratedDataset)
        else None
    )


def get_dataset_title(name: str, tiny: bool, options: DataOptions) -> str:
    """Returns the dataset title that is shown with every score. It omits a path's directories."""
    if not isinstance(dataset := NAMED_DATASETS.get(name), GeneratedDataset):
        return escape_control_characters(Path(name).name or name)
    variant = (
        f": {dataset.describe_tiny_variant(options)}"
        if tiny and dataset.describe_tiny_variant
        else ""
    )
    return f"{name} (generated{variant})"


def generate_with_step_count(
    name: str, tiny: bool, options: DataOptions, steps: int, count: int
) -> list[Example]:
    """Returns `count` new examples like those of the dataset `name`, with `steps` steps each.

    Returns [] if the dataset has no generator for proofs of that length.
    """
    balanced_sampler = prontoqa.sample_terse if tiny else prontoqa.sample_balanced
    samplers = {"prontoqa": prontoqa.sample_example, "prontoqa_balanced": balanced_sampler}
    if name in samplers and steps > 1:
        return prontoqa.generate(steps - 1, {"longer": count}, sampler=samplers[name])["longer"]
    if name == "chains" and steps <= chains.MAX_HOPS:
        return splits.generate(chains.create_sampler([steps]), {"longer": count})["longer"]
    if name in NAMED_DATASETS and name.startswith("prosqa") and steps <= MAX_HOPS:
        use_toy_graphs = name == "prosqa_toy" or (tiny and has_tiny_variant(name))
        sampler = prosqa_balanced.create_sampler(
            use_toy_graphs, range(steps, steps + 1), bool(options.negation)
        )
        return prosqa.generate(sampler, {"longer": count})["longer"]
    return []
