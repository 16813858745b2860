"""The methods by name: the built-in ones, and those that a user's program has registered.

This module does not import JAX. A built-in method's file is imported when the method is first used.
"""

import dataclasses
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from coconut_jax.methods.functions import REGISTERED_FUNCTIONS, FunctionOption
from coconut_jax.methods.options import (
    NoOptions,
    create_options,
    get_option_types,
    require_valid_options,
)
from coconut_jax.methods.settings import CURRICULUM_SETTINGS, RECIPES, Settings, SourceRun
from coconut_jax.runtime.declarations import Flag, read_flags
from coconut_jax.runtime.errors import CoconutError, look_up
from coconut_jax.runtime.source_code import compute_code_digest, find_importing_file

if TYPE_CHECKING:
    from coconut_jax.methods.stage import Proofs, Stage

# The methods that train a new model. Each has a file of its name in this package.
BUILT_IN_METHODS = (
    *("coconut", "cot", "no_cot", "pause", "coconut_no_curriculum", "coconut_no_thought"),
    *("coconut_pause_as_thought", "coconut_learned_stop", "coconut_supervised", "pause_supervised"),
    *("icot_si", "icot_kd", "codi", "pccot", "sim_cot", "lotus", "colar"),
)
# The module that registers each method of the package.
PACKAGE_METHODS = {name: f"{__package__}.{name}" for name in BUILT_IN_METHODS} | {
    "grpo": "coconut_jax.rl.grpo"
}
RECIPE_KEYS = ("tiny", "small", "paper", *(f"paper/{recipe}" for recipe in RECIPES))

ChooseDefaults = Callable[[SourceRun, str], Mapping[str, Any]]


class PublishedResult(NamedTuple):
    """A result from a paper, which `table` shows beside runs that follow the paper's recipe."""

    accuracy: float  # In percent.
    new_tokens: float | None = None  # The mean number of generated tokens per question.


@dataclasses.dataclass(frozen=True)
class Method:
    """A registered method. The attributes are the arguments of `register`, and a digest."""

    name: str
    stage_function: Callable[..., "list[Stage]"]
    options_class: type
    list_used_settings: Callable[[Settings], Collection[str]]
    recipes: Mapping[str, Mapping[str, Any]]
    published: Mapping[str, PublishedResult]
    choose_source_defaults: ChooseDefaults | None
    function_options: Sequence[FunctionOption]
    code_digest: str | None  # Of the user's source code, as it was at registration.

    @property
    def continues_run(self) -> bool:
        return self.choose_source_defaults is not None

    def reads_extra_fields(self, options: Mapping[str, Any]) -> bool:
        """Returns whether `options` name a user's function that receives the training examples."""
        return any(
            x.receives_examples and options.get(x.option) not in (None, x.default)
            for x in self.function_options
        )

    @property
    def option_types(self) -> dict[str, Any]:
        return get_option_types(self.options_class)

    def create_options(self, values: Mapping[str, Any]) -> Any:
        """Returns the method's options, with their defaults where `values` has none."""
        for name in values.keys() - self.option_types.keys():
            raise CoconutError(f"The method {self.name} has no option --{name}. Drop it.")
        return create_options(self.options_class, values)

    def build_stages(self, settings: Settings, max_step_count: "Proofs") -> "list[Stage]":
        options = self.create_options(settings.options)
        if self.options_class is NoOptions:
            return self.stage_function(settings, max_step_count)
        return self.stage_function(settings, max_step_count, options)


REGISTERED_METHODS: dict[str, Method] = {}


def register[F: Callable[..., Any]](
    name: str,
    *,
    options: type = NoOptions,
    list_used_settings: Callable[[Settings], Collection[str]] = lambda settings: (
        CURRICULUM_SETTINGS
    ),
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
    published: Mapping[str, PublishedResult] | None = None,
    choose_source_defaults: ChooseDefaults | None = None,
    function_options: Sequence[FunctionOption] = (),
) -> Callable[[F], F]:
    """Returns a decorator that registers a function from settings to stages as `--method=name`.

    A run directory stores `name` and a digest of the source code. To open the run, register the
    method again first.

    Args:
        name: Letters, digits and underscores.
        options: A frozen dataclass. Each field becomes a flag, with its docstring as the help text.
            The decorated function receives an instance as its third argument.
        list_used_settings: Returns the subset of `CURRICULUM_SETTINGS` that the stages depend on.
            A flag that sets one of the others is refused. By default, all of them are used.
        recipes: Defaults for settings and options, under "tiny", "small", "paper", or
            "paper/" and the name of a recipe.
        published: Results with GPT-2, by data set. "a/b" is the score on b after training on a, and
            "multiplication_4" is that task with 4 digits.
        choose_source_defaults: Declares that the method continues the run `init_from`, which it
            finds as `Settings.source_run`. Given that and the preset's name, it returns defaults.
        function_options: The options that name functions. A run stores their code digests.

    Example:
        @register("mine", options=Options)
        def build_stages(settings, max_step_count, options):
            return coconut_stages(settings, max_step_count, Mine(beta=options.beta))
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or _is_reserved(name):
        raise CoconutError(
            f"A method needs a name of its own, of letters, digits and underscores, not {name!r}."
        )
    require_valid_options(options)
    for key in recipes or {}:
        look_up("key of recipes", key, dict.fromkeys(RECIPE_KEYS))

    def add_method(stage_function: F) -> F:
        parameters = ("settings", "max_step_count", *(() if options is NoOptions else ("options",)))
        try:
            inspect.signature(stage_function).bind(*parameters)
        except TypeError as error:
            raise CoconutError(
                f"The function of the method {name} should take ({', '.join(parameters)})."
            ) from error
        digest = compute_code_digest(stage_function, find_importing_file())
        REGISTERED_METHODS[name] = Method(
            name,
            stage_function,
            options,
            list_used_settings,
            recipes or {},
            published or {},
            choose_source_defaults,
            function_options,
            digest,
        )
        return stage_function

    return add_method


def _is_reserved(name: str) -> bool:
    """A built-in name can be registered only once, while its own module is being imported."""
    is_importing = PACKAGE_METHODS.get(name) in sys.modules and name not in REGISTERED_METHODS
    return name in PACKAGE_METHODS and not is_importing


def list_method_names() -> list[str]:
    return list(dict.fromkeys([*PACKAGE_METHODS, *REGISTERED_METHODS]))


def find_method(name: str) -> Method:
    """Returns the method `name`, and imports it first if it is built in."""
    if name in PACKAGE_METHODS:
        importlib.import_module(PACKAGE_METHODS[name])
    if name not in REGISTERED_METHODS:
        raise CoconutError(
            f"Unknown method {name!r}. Choose from: {', '.join(list_method_names())}.\n"
            "For one of your own, import the file that registers it, or pass it as --method_file."
        )
    return REGISTERED_METHODS[name]


def get_all_option_types(preferred_methods: Collection[str] = ()) -> dict[str, Any]:
    """Returns the types of all methods' options. `preferred_methods` win if two share a name."""
    names = sorted(list_method_names(), key=lambda name: name in preferred_methods)
    return {
        option: annotation
        for name in names
        for option, annotation in find_method(name).option_types.items()
    }


def describe_options(name: str) -> dict[str, Flag]:
    """Returns the help text of the method's options, without importing a built-in method."""
    if name in PACKAGE_METHODS:
        path = Path(__file__).parents[2].joinpath(*PACKAGE_METHODS[name].split("."))
        return read_flags(path.with_suffix(".py"), "Options")
    descriptions: dict[str, Flag] = {}
    for base in filter(dataclasses.is_dataclass, reversed(find_method(name).options_class.__mro__)):
        descriptions |= read_flags(Path(inspect.getfile(base)), base.__name__)
    return descriptions


def import_method_files(paths: Iterable[str]) -> None:
    """Runs each Python file in `paths`, and refuses two different definitions of one name."""
    digests: dict[str, str | None] = {}
    for path in dict.fromkeys(Path(path).expanduser().resolve() for path in paths):
        methods, functions = dict(REGISTERED_METHODS), dict(REGISTERED_FUNCTIONS)
        _import_file(path)
        new_digests = {
            f"method {name}": method.code_digest
            for name, method in REGISTERED_METHODS.items()
            if method is not methods.get(name)
        } | {
            key: compute_code_digest(function)
            for key, function in REGISTERED_FUNCTIONS.items()
            if function is not functions.get(key)
        }
        for name, digest in new_digests.items():
            if digests.setdefault(name, digest) != digest:
                raise CoconutError(f"{path} and another --method_file both register the {name}.")


def _import_file(path: Path) -> None:
    """Runs the Python file at `path` as a new module. Its directory joins `sys.path`."""
    # Cached bytecode could be older than the source that the digest is computed from.
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    module = types.ModuleType(f"coconut_method_file_{len(sys.modules)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.append(str(path.parent))
    exec(code, vars(module))
