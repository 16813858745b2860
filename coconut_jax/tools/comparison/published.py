"""Finds the published result that a run can be compared with. Each method's file has its own."""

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
    return method.published.get(f"{task}/{test_set}" if is_transfer else task)
