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
