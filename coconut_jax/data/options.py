"""The data flags, which select a variant of a named dataset or the fields of a data file."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import Flags, define_flag

MAX_HOPS = 14  # Deeper ProsQA graphs would need more concept names than ProsQA has.
ROLES = ("question", "steps", "answer")
INDEX_BASES = ("from_0", "from_1", "text")  # The values of --answers_are.
FILE_FLAGS = (*(f"{r}_{kind}" for kind in ("column", "template") for r in ROLES), "answers_are")


@dataclasses.dataclass(frozen=True)
class DataOptions(Flags):
    hops: int | None = define_flag("ProntoQA: the number of hops in a proof.", None, low=1, high=50)
    max_hops: int | None = define_flag(
        "prosqa_balanced: the maximum number of hops in a proof.", None, low=3, high=MAX_HOPS
    )
    negation: bool | None = define_flag(
        "prosqa_balanced: add a negated statement that rules out the wrong option.", None
    )
    digits: int | None = define_flag(
        "multiplication: the number of digits in each operand.", None, low=1, high=20
    )
    test_file: str | None = define_flag(
        "multiplication: use this file as the test split, and exclude it from training.", None
    )
    sentences: bool | None = define_flag(
        "gsm8k: use the sentences as steps, instead of their equations.", None
    )
    local_files: str | None = define_flag(
        "A directory with a published dataset's files, to read instead of downloading.", None
    )
    question_column: str | None = define_flag(
        "Files: all fields of the question, as in a.b,c.", None
    )
    steps_column: str | None = define_flag(
        "Files: the field or fields with the steps, or none.", None
    )
    answer_column: str | None = define_flag("Files: the field or fields with the answer.", None)
    answers_are: str | None = define_flag(
        "Files with options: whether a numeric answer is an option's index or its text.",
        None,
        choices=INDEX_BASES,
    )
    question_template: str | None = define_flag(
        "Files: a Jinja template, as in '{{ a }} {{ b }}'. It overrides --question_column.", None
    )
    steps_template: str | None = define_flag(
        "Files: a Jinja template with one step on each line. It overrides --steps_column.", None
    )
    answer_template: str | None = define_flag(
        "Files: a Jinja template of the answer. It overrides --answer_column.", None
    )

    def get_template(self, role: str) -> str | None:
        """Returns --<role>_template, where `role` is one of `ROLES`."""
        return getattr(self, f"{role}_template")

    def get_column(self, role: str) -> str | None:
        """Returns --<role>_column, or None if a template overrides it."""
        return getattr(self, f"{role}_column") if self.get_template(role) is None else None

    def update(self, other: "DataOptions") -> "DataOptions":
        """Returns a copy with the flags of `other`. Its columns replace this one's templates."""
        templates = {f"{role}_template": None for role in ROLES if other.get_column(role)}
        return dataclasses.replace(self, **templates | other.explicit_flags)

    def has_flag(self, role: str) -> bool:
        """Returns whether a template or a column flag selects the fields of `role`."""
        return self.get_template(role) is not None or bool(self.get_column(role))

    @classmethod
    def split_flags(cls, flags: Mapping[str, Any]) -> tuple["DataOptions", dict[str, Any]]:
        """Returns the `DataOptions` built from the data flags in `flags`, and the other flags."""
        data_flags = {name: value for name, value in flags.items() if name in cls.get_names()}
        return cls.from_flags(data_flags), {
            name: value for name, value in flags.items() if name not in data_flags
        }

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "DataOptions":
        for name in flags:
            look_up("data flag", name, dict.fromkeys(cls.get_names()))
        return cls(**flags)

    @property
    def explicit_flags(self) -> dict[str, Any]:
        """The flags that are set (not None), by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def require_supported_flags(self, names: Collection[str], dataset: str) -> None:
        """Raises `CoconutError` if a flag is set that is not in `names`, the flags of `dataset`."""
        if unsupported_flags := [f"--{name}" for name in self.explicit_flags if name not in names]:
            supported_flags = ", ".join(f"--{name}" for name in names) or "none"
            raise CoconutError(
                f"{dataset} has no use for {unsupported_flags[0]}. "
                f"Its data flags: {supported_flags}."
            )
