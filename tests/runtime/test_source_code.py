"""The digest of a user's code changes with everything that the code can depend on."""

import runpy

import pytest

from coconut_jax.runtime.source_code import compute_code_digest

FILES = {
    "mine.py": """
import json
import numpy
from digest_test_package.scales import SCALE

OFFSETS = {"first": 1}
OFFSETS["second"] = 2

def compute(x):  # A comment.
    import digest_test_lazy
    return SCALE * x + OFFSETS["second"]

max_steps = 3
""",
    "digest_test_lazy.py": "LIMIT = 4",
    "digest_test_package/__init__.py": "",
    "digest_test_package/scales.py": "from . import base\nSCALE = 2 * base.UNIT",
    "digest_test_package/base.py": "UNIT = 5",
    "unrelated.py": "UNUSED = 6",
}
GUARD = "\nif __name__ == '__main__':\n    max_steps = 7\n"


@pytest.mark.parametrize(
    ("old", "new", "changes_module", "changes_script"),
    [
        ("SCALE * x", "SCALE / x", True, True),
        ('["second"] = 2', '["second"] = 9', True, True),
        ("LIMIT = 4", "LIMIT = 9", True, True),
        ("UNIT = 5", "UNIT = 9", True, True),
        ("max_steps = 3", "max_steps = 9", True, False),
        ("max_steps = 7", "max_steps = 9", False, False),
        ("UNUSED = 6", "UNUSED = 9", False, False),
        ("# A comment.", "# Another.\n", False, False),
    ],
)
def test_which_edits_change_the_digest(tmp_path, old, new, changes_module, changes_script):
    def compute_digests(directory, replacement):
        for name, text in (FILES | {"guarded.py": FILES["mine.py"] + GUARD}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text.replace(old, replacement))
        runs = ("guarded.py", "mine"), ("guarded.py", "__main__"), ("mine.py", "__main__")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(directory)
            functions = [runpy.run_path(str(directory / x), run_name=y)["compute"] for x, y in runs]
            module, guarded_script, script = map(compute_code_digest, functions)
        assert module == guarded_script
        return module, script

    before, after = compute_digests(tmp_path / "a", old), compute_digests(tmp_path / "b", new)
    assert (before[0] != after[0], before[1] != after[1]) == (changes_module, changes_script)
