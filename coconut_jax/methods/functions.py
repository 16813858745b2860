"""Options whose value is the name of a function, which a user's program can register."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from coconut_jax.runtime.errors import CoconutError
from coconut_jax.runtime.source_code import compute_code_digest

# Users' functions, by a key such as "reward brief": the option's name, and then the function's.
REGISTERED_FUNCTIONS: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class FunctionOption[F: Callable[..., Any]]:
    """The functions that `--option` can name.

    Attributes:
        built_in: By name. A user's function can take any of these names, except for `default`.
        receives_examples: Whether a function can read the training examples' extra fields.
    """

    option: str
    default: str
    built_in: Mapping[str, F]
    receives_examples: bool = False

    def register(self, name: str) -> Callable[[F], F]:
        if not isinstance(name, str) or name in ("", self.default):
            raise CoconutError(f"The {self.option} needs a name of its own, not {name!r:.60}.")

        def add_function(function: F) -> F:
            REGISTERED_FUNCTIONS[f"{self.option} {name}"] = function
            return function

        return add_function

    def find(self, name: str) -> F:
        functions: dict[str, Any] = dict(self.built_in)
        for key, function in REGISTERED_FUNCTIONS.items():
            if key.startswith(f"{self.option} "):
                functions[key.partition(" ")[2]] = function
        if name not in functions:
            raise CoconutError(
                f"Unknown {self.option} {name!r}. Choose from "
                f"{', '.join(dict.fromkeys([self.default, *functions]))}, or pass the file that "
                "registers it as --method_file."
            )
        return functions[name]

    def compute_digests(self, name: str) -> dict[str, str | None]:
        """Returns the code digest of the function `name`, or nothing if it is the default."""
        key = f"{self.option} {name}"
        if key in REGISTERED_FUNCTIONS:
            return {key: compute_code_digest(REGISTERED_FUNCTIONS[key])}
        return {key: "built-in"} if name in self.built_in.keys() - {self.default} else {}
