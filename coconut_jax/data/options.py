"""The data flags, which select a variant of a named dataset or the fields of a data file."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args

from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.flags import Flags, Range, get_union_members

MAX_HOPS = 14  # Deeper ProsQA graphs would need more concept names than ProsQA has.
ROLES = ("question", "steps", "answer")
FILE_FLAGS = (*(f"{r}_{kind}" for kind in ("column", "template") for r in ROLES), "answers_are")


@dataclasses.dataclass(frozen=True)
class DataOptions(Flags):
    hops: Annotated[int | None, Range(1, 50)] = None
    """ProntoQA: the number of hops in a proof."""
    max_hops: Annotated[int | None, Range(3, MAX_HOPS)] = None
    """chains, prosqa_balanced: the maximum number of hops in a proof."""
    negation: bool | None = None
    """prosqa_balanced: add a negated statement that rules out the wrong option."""
    digits: Annotated[int | None, Range(1, 20)] = None
    """multiplication: the number of digits in each operand."""
    test_file: str | None = None
    """multiplication: use this file as the test split, and exclude it from training."""
    sentences: bool | None = None
    """gsm8k: use the sentences as steps, instead of their equations."""
    local_files: str | None = None
    """A directory with a published dataset's files, to read instead of downloading."""
    question_column: str | None = None
    """Files: all fields of the question, as in a.b,c."""
    steps_column: str | None = None
    """Files: the field or fields with the steps, or none."""
    answer_column: str | None = None
    """Files: the field or fields with the answer."""
    answers_are: Literal["from_0", "from_1", "text"] | None = None
    """Files with options: whether a numeric answer is an option's index or its text."""
    question_template: str | None = None
    """Files: a Jinja template, as in '{{ a }} {{ b }}'. It overrides --question_column."""
    steps_template: str | None = None
    """Files: a Jinja template with one step on each line. It overrides --steps_column."""
    answer_template: str | None = None
    """Files: a Jinja template of the answer. It overrides --answer_column."""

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


INDEX_BASES = get_args(get_union_members(DataOptions.get_types()["answers_are"])[0])
