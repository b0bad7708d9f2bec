"""Control gates, and those built for routing, which score a rollout along one direction in the activations."""

from typing import Annotated

from pydantic import Field

from shunt.core.settings import Count, Positive, Section


class DirectionSettings(Section):
    """The gates `contrast` and `otsu`, for routing"""

    gate_depth: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of the model's layers, from the input up, that `contrast` and `otsu` read."""
    gate_threshold: Positive = 0.5
    """`contrast` flags a score this share of the pairs' gap above its group's lowest."""
    gate_standardize: bool = False
    """Divide the direction by its standard error over the pairs, clamped to 3."""
    otsu_window: Annotated[int, Field(ge=8)] = 256
    """Recent rollouts that `otsu` places its cuts on. It absorbs everything until it has half as many."""
    otsu_refresh: Count = 5
    """Steps between two computations of `otsu`'s direction."""
