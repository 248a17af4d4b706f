"""A tiny environment whose every reward and ending can be worked out by hand."""

import gymnasium
import numpy as np

from tests.support import make_dataset

CORRIDOR, COUNTER = "tests.support.corridor:Corridor-v0", "tests.support.corridor:Counter-v0"


class Corridor(gymnasium.Env):
    """Starts at 0, moves by its action, and succeeds at 15."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1)
        return self.place, {}

    def step(self, action):
        self.place = np.maximum(self.place + action, -5)
        arrived = bool(self.place[0] >= 15)
        return self.place, float(arrived), arrived, False, {"success": arrived}


class Counter(Corridor):
    """Step n observes n and earns n. The seed is the step that terminates."""

    def reset(self, *, seed=None, options=None):
        self.end = seed
        return super().reset(seed=seed)

    def step(self, action):
        self.place = self.place + 1
        # As Gymnasium's old wrappers did, it names the time limit even where that was not reached.
        return (
            self.place,
            self.place[0],
            self.place[0] == self.end,
            False,
            {"TimeLimit.truncated": False},
        )


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=40)
gymnasium.register("Counter-v0", Counter, max_episode_steps=6)


def wander(folder, width=1):
    """Episodes that each keep one speed, left or right, and earn nothing."""
    rng, episodes = np.random.default_rng(0), []
    for speed in np.tile([-0.9, -0.5, 0.5, 0.9], 15):
        actions = np.clip(speed + rng.normal(0, 0.1, (12, 1)), -1, 1)
        states = np.tile(rng.uniform(0, 10) + np.vstack([[0], actions]).cumsum(0), width)
        episodes.append(
            {"obs": {"state": states[:-1]}, "next_obs": {"state": states[1:]}, "actions": actions}
        )
    return make_dataset(folder, episodes, val_fraction=0.1)
