"""Converts the records of an older run directory to the current format, as they are read.

No other module knows that older formats exist. Files are not rewritten, so a read-only run opens.

    format 1  has no `recipe`, no early ending, and no hashes of its training questions.
    format 2  stores all methods' options among the settings, and no training examples.
"""

from typing import Any

from coconut_jax.runtime.errors import CoconutError

FORMAT = 3
Record = dict[str, Any]

# In format 1, the data set's name selected the recipe.
FORMAT_1_RECIPES = {"gsm8k": "gsm8k", "gsm8k_aug": "gsm8k", "multiplication": "multiplication"}
# The settings of format 2 that format 3 lacks, with the methods that have them as options.
FORMAT_2_OPTIONS = {
    "hand_set": (),  # It affected only the initial weights.
    "pauses": ("pause",),
    "removal_rate": ("icot_si",),
    "iterations": ("pccot",),
    "distillation_weight": ("codi", "pccot"),
    "coconut_epochs": ("sim_cot",),
    "soft_tokens": ("coconut",),
}
# The options that a stored run may lack, with the values that reproduce its recipe.
ADDED_OPTIONS: dict[str, Record] = {"colar": {"nll_beta": 0.0}, "grpo": {"kl_reduction": "batch"}}
# The options that another has replaced, with its name and its value for each of theirs.
REPLACED_OPTIONS: dict[str, dict[str, tuple[str, dict[Any, str]]]] = {
    "grpo": {
        "normalize_advantages": ("advantage", {False: "dr_grpo", True: "grpo"}),
        "token_reduction": ("objective", {"sum": "dr_grpo", "mean": "grpo"}),
    }
}


def migrate_config(record: Record, path: object) -> Record:
    """Returns the content of config.json in the current format. `path` is for error messages."""
    if record["format"] not in range(1, FORMAT + 1):
        raise CoconutError(f"{path} has format {record['format']}. Upgrade coconut-jax to open it.")
    for migrate in (_migrate_from_format_1, _migrate_from_format_2)[record["format"] - 1 :]:
        record = migrate(record)
    settings = dict(record["settings"])
    for old_name, (name, values) in REPLACED_OPTIONS.get(settings["method"], {}).items():
        if old_name in settings:
            settings[name] = values[settings.pop(old_name)]
    if settings.get("model"):  # A run that lacks this setting was trained without a template.
        settings.setdefault("chat_template", False)
    return record | {"settings": ADDED_OPTIONS.get(settings["method"], {}) | settings}


def migrate_progress(record: Record) -> Record:
    """Returns a checkpoint's progress record in the current format."""
    return {"learned_at": None} | record


def migrate_stage(stage: int, last_stage: int) -> int:
    """Returns a checkpoint's stage. Format 2 could repeat the last stage of a user's method."""
    return min(stage, last_stage)


def migrate_results(record: Record) -> Record:
    """Returns results.json with the name of its scoring rule. `train` rescores an outdated one."""
    return {"scoring": "outdated"} | record


def _migrate_from_format_1(record: Record) -> Record:
    settings = dict(record["settings"])
    if settings["preset"] == "paper":
        settings["recipe"] = FORMAT_1_RECIPES.get(record["dataset"], "prosqa")
    return record | {"format": 2, "settings": settings}


def _migrate_from_format_2(record: Record) -> Record:
    method, preset = record["settings"]["method"], record["settings"]["preset"]
    settings = {
        name: value
        for name, value in record["settings"].items()
        if method in FORMAT_2_OPTIONS.get(name, (method,))
    }
    data_options = {
        name: value for name, value in record["data_options"].items() if name != "verbatim"
    }
    return record | {
        "format": 3,
        "settings": settings,
        "properties": {"toy_data": preset == "tiny", "imported": preset == "imported"},
        "data_options": data_options,
        "explicit_settings": [],  # They were not recorded, so only flags that are repeated count.
        "vocabulary_digest": None,
    }
