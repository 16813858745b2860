import pytest

from coconut_jax.run.migrate import migrate_config


@pytest.mark.parametrize(
    ("stored", "added"),
    [
        ({"method": "colar"}, {"nll_beta": 0}),
        ({"method": "colar", "nll_beta": 1}, {}),
        ({"method": "grpo"}, {"kl_reduction": "batch"}),
    ],
)
def test_a_stored_run_keeps_its_recipe_when_an_option_is_added(stored, added):
    assert migrate_config({"format": 3, "settings": stored}, "")["settings"] == stored | added


@pytest.mark.parametrize(
    ("normalizes", "reduction", "expected"),
    [(False, "mean", ("dr_grpo", "grpo")), (True, "sum", ("grpo", "dr_grpo"))],
)
def test_replaced_options_are_converted(normalizes, reduction, expected):
    common = {"method": "grpo", "kl_reduction": "group"}
    stored = common | {"normalize_advantages": normalizes, "token_reduction": reduction}
    settings = migrate_config({"format": 3, "settings": stored}, "")["settings"]
    assert settings == common | {"advantage": expected[0], "objective": expected[1]}
