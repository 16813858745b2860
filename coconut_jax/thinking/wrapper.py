"""A thinker that adds randomness to another one, for a run that continues a trained model."""

import dataclasses
from typing import ClassVar, Self

from coconut_jax.model.transformer import Params
from coconut_jax.thinking.thinker import Thinker


@dataclasses.dataclass(frozen=True, kw_only=True)
class WrapperThinker(Thinker):
    """A subclass must think exactly as `inner` does if it gets no seeds.

    Attributes:
        inner: The thinker of the trained model.
        derived_names: The wrapper's entries in the parameters. They are computed from the others.
    """

    inner: Thinker

    derived_names: ClassVar[tuple[str, ...]] = ()
    is_stochastic: ClassVar[bool] = True

    @property
    def feeds_back(self) -> bool:  # type: ignore[override]  # Here it depends on a field.
        return self.inner.feeds_back

    @property
    def backbone_count(self) -> int:  # type: ignore[override]
        return self.inner.backbone_count

    def with_fixed_count(self) -> Self:
        return dataclasses.replace(self, inner=self.inner.with_fixed_count())

    def get_backbone_params(self, params: Params) -> Params:
        return self.inner.get_backbone_params(params)

    def with_backbone(self, params: Params, backbone: Params) -> Params:
        return self.inner.with_backbone(params, backbone)


def unwrap_thinker(thinker: Thinker) -> Thinker:
    return thinker.inner if isinstance(thinker, WrapperThinker) else thinker


def unwrap_params(thinker: Thinker, params: Params) -> Params:
    """Returns the entries of `params` that belong to `unwrap_thinker(thinker)`."""
    derived_names = thinker.derived_names if isinstance(thinker, WrapperThinker) else ()
    return {name: params[name] for name in params if name not in derived_names}
