"""Goal samplers: the built-in ones, and how any is applied."""

import math
from typing import Any

from trackway.data import windows
from trackway.data.config import GoalConfig, MixedGoalConfig
from trackway.data.sampling.rows import SampleRows
from trackway.errors import TrackwayError
from trackway.registry import GOAL_SAMPLERS, register_goal_sampler


@register_goal_sampler("future", GoalConfig)
def future(config: GoalConfig, rows: SampleRows, uniform: Any, xp: Any) -> SampleRows:
    return _ahead(rows, 1, config.horizon, uniform, xp)


@register_goal_sampler("onward", GoalConfig)
def onward(config: GoalConfig, rows: SampleRows, uniform: Any, xp: Any) -> SampleRows:
    """As Octo draws: unlike with `future`, any step may be its own goal."""
    return _ahead(rows, 0, config.horizon, uniform, xp)


def _ahead(rows: SampleRows, least: int, most: int | None, uniform: Any, xp: Any) -> SampleRows:
    """From `least` to `most` of the model's steps on. The last of them may be cut short by the end."""
    before, left = xp.zeros_like(rows.step) + least - 1, rows.stride.covering(rows.last - rows.step)
    steps = windows.future_goal(before, left, most and most + 1 - least, uniform, xp)
    return rows._replace(step=xp.minimum(rows.step + rows.stride.offset(steps), rows.last))


@register_goal_sampler("mixed", MixedGoalConfig)
def mixed(config: MixedGoalConfig, rows: SampleRows, uniform: Any, xp: Any) -> SampleRows:
    if config.discount is None:
        goals = future(config, rows, uniform, xp)
    else:
        goals = _geometric(rows, config.discount, config.horizon, uniform, xp)
    kind = rows.uniform(1)
    goals = goals._replace(step=xp.where(kind < config.p_curgoal, rows.step, goals.step))
    if not config.p_randomgoal:
        return goals
    others, is_random = rows.anywhere(), kind >= 1 - config.p_randomgoal
    return goals._replace(
        episode=xp.where(is_random, others.episode, goals.episode),
        step=xp.where(is_random, others.step, goals.step),
    )


def _geometric(
    rows: SampleRows, discount: float, most: int | None, uniform: Any, xp: Any
) -> SampleRows:
    """At least one of the model's steps on. Whatever would pass the end stops there."""
    left = rows.stride.covering(rows.last - rows.step)
    left = xp.minimum(left, most) if most else left
    drawn = 1 + xp.floor(xp.log1p(-uniform) / math.log(discount))
    steps = xp.astype(xp.minimum(drawn, xp.astype(left, drawn.dtype)), rows.step.dtype)
    return rows._replace(step=xp.minimum(rows.step + rows.stride.offset(steps), rows.last))


@register_goal_sampler("final", GoalConfig)
def final(config: GoalConfig, rows: SampleRows, uniform: Any, xp: Any) -> SampleRows:
    return rows._replace(step=rows.last)


@register_goal_sampler("recorded", GoalConfig)
def recorded(config: GoalConfig, rows: SampleRows, uniform: Any, xp: Any) -> SampleRows:
    """Each step stores its own goal."""
    return rows


def with_goals(config: GoalConfig | None, rows: SampleRows, xp: Any) -> SampleRows:
    """`rows` with their `goal`, unless they need none or have one."""
    if config is None or rows.goal is not None:
        return rows
    goal = GOAL_SAMPLERS[config.source](config, rows, rows.goal_draw, xp)
    if not isinstance(goal, SampleRows):
        raise TrackwayError(
            f"The goal sampler '{config.source}' returned a {type(goal).__name__}. "
            "Return rows, such as `rows._replace(step=steps)`."
        )
    # Its `read` and its bounds may still be the old episode's.
    if goal.episode is not rows.episode:
        goal = rows.source.rows(goal.episode, goal.step)
    step = xp.astype(
        xp.minimum(xp.maximum(goal.step, 0), xp.astype(goal.last, goal.step.dtype)), rows.step.dtype
    )
    return rows._replace(goal=goal._replace(step=step))


def with_value_goals(config: GoalConfig, rows: SampleRows, xp: Any) -> SampleRows:
    """`rows` with a `goal` whose draws share nothing with those of their first."""
    rows = rows._replace(keys=rows.source.other_keys(rows.keys), goal=None)
    return with_goals(config, rows._replace(goal_draw=rows.uniform(0)), xp)
