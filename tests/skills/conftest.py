import pytest

from tests.support.corridor import wander
from tests.support.training import configure
from train import skills

SIZES = {"latent_size": 2, "recurrent_size": 8, "hidden_dims": [16], "prior_dims": [16]}


@pytest.fixture(scope="session")
def wandering(tmp_path_factory):
    return wander(tmp_path_factory.mktemp("wandering") / "d")


@pytest.fixture(scope="session")
def pretrain(wandering, tmp_path_factory):
    """The run of each form of skills, trained once."""
    root = tmp_path_factory.mktemp("skills")

    def run_of(form):
        if not (root / form).exists():
            config = configure(
                skills.SkillsConfig,
                {"d": wandering},
                {"batch_size": 32},
                steps=400,
                log_freq=100,
                network=SIZES | {"form": form},
                optimizer={"learning_rate": 0.01},
                target_kl=0.01 if form == "spirl_open" else None,
            )
            skills.train(config, root / form)
        return root / form

    return run_of
