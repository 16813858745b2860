"""Finds the published result that a run can be compared with."""

from coconut_jax.methods.catalog import PublishedResult, find_method
from coconut_jax.methods.settings import VARIANT_SETTINGS
from coconut_jax.run.config import Config
from coconut_jax.training.presets import resolve_settings

# A run is comparable if these settings, including its method's options, match the paper's recipe.
DEFINING_SETTINGS = (
    *("preset", "model", "layer_order", "recipe", "thoughts_per_step", "lora_rank", "options"),
    *VARIANT_SETTINGS,
)
PUBLISHED_HOPS, DEFAULT_DIGITS = 5, 4
# Table 1 of Hao et al., 2024: for each data set, the accuracy and any count of generated tokens.
# The results of other papers are in their methods' files.
TABLE_1_DATASETS = ("gsm8k_aug", "prontoqa", "prosqa")
TABLE_1: dict[str, list[tuple[float, ...]]] = {
    "coconut": [(34.1, 8.2), (99.8, 9.0), (97.0, 14.2)],
    "cot": [(42.9, 25.0), (98.8, 92.5), (77.5, 49.4)],
    "no_cot": [(16.5, 2.2), (93.8, 3.0), (76.7, 8.2)],
    "icot_si": [(30.0,), (99.8,), (98.2,)],
    "pause": [(16.4,), (77.7,), (75.9,)],
    "coconut_no_curriculum": [(14.4,), (52.4,), (76.1,)],
    "coconut_no_thought": [(21.6,), (99.9,), (95.5,)],
    "coconut_pause_as_thought": [(24.1,), (100.0,), (96.6,)],
}


def find_published_result(config: Config, test_set: str | None = None) -> PublishedResult | None:
    """Returns the result for the run's method and data, or for its transfer to `test_set`."""
    method, data_options = find_method(config.settings.method), config.data_options
    settings = config.settings.update(vars(method.create_options(config.settings.options)))
    recipe = resolve_settings("paper", config.dataset, method=settings.method)
    follows_recipe = all(
        getattr(settings, name) == getattr(recipe, name) for name in DEFINING_SETTINGS
    )
    if not follows_recipe or data_options.hops not in (None, PUBLISHED_HOPS):
        return None
    aliases = {
        "prosqa_official": "prosqa",
        "multiplication": f"multiplication_{data_options.digits or DEFAULT_DIGITS}",
    }
    task = aliases.get(config.dataset, config.dataset)
    is_transfer = test_set not in (None, config.dataset)
    table_row = [PublishedResult(*cell) for cell in TABLE_1.get(method.name, ())]
    results = dict(zip(TABLE_1_DATASETS, table_row, strict=False)) | dict(method.published)
    return results.get(f"{task}/{test_set}" if is_transfer else task)
