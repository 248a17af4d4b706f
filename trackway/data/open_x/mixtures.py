"""The published mixtures. Each weight is still to be multiplied by its dataset's size."""

_X = "_converted_externally_to_rlds"
_DOORS = "nyu_door_opening_surprising_effectiveness"

_SOUP = {
    "fractal20220817_data": 0.54087122203,
    "kuka": 0.8341046294,
    "bridge_dataset": 1.0,
    "taco_play": 2.0,
    "jaco_play": 1.0,
    "berkeley_cable_routing": 1.0,
    "roboturk": 2.0,
    _DOORS: 1.0,
    "viola": 2.0,
    "berkeley_autolab_ur5": 2.0,
    "toto": 1.0,
    "language_table": 0.1,
    f"stanford_hydra_dataset{_X}": 2.0,
    f"austin_buds_dataset{_X}": 1.0,
    f"nyu_franka_play_dataset{_X}": 3.0,
    f"furniture_bench_dataset{_X}": 0.1,
    f"ucsd_kitchen_dataset{_X}": 2.0,
    f"austin_sailor_dataset{_X}": 1.0,
    f"austin_sirius_dataset{_X}": 1.0,
    "bc_z": 0.2,
    f"dlr_edan_shared_control{_X}": 1.0,
    f"iamlab_cmu_pickup_insert{_X}": 1.0,
    "utaustin_mutex": 1.0,
    "berkeley_fanuc_manipulation": 2.0,
    "cmu_stretch": 1.0,
}
_RT_X = dict(list(_SOUP.items())[:11]) | {
    "jaco_play": 2.0,
    "berkeley_cable_routing": 3.0,
    "roboturk": 1.0,
    _DOORS: 5.0,
    "berkeley_autolab_ur5": 1.0,
}


def _without(weights: dict[str, float], *names: str) -> dict[str, float]:
    return {name: weight for name, weight in weights.items() if name not in names}


_SOUP_PLUS = _without(_SOUP, _DOORS) | {"droid": 0.06, "fmb_dataset": 1.0, "dobbe": 0.2}

# Each name begins with the project whose choices it takes.
MIXTURES = {
    "octo_magic_soup": _SOUP,
    "octo_rtx": _RT_X,
    "openvla_magic_soup": _without(_SOUP, _DOORS, "bc_z"),
    "openvla_magic_soup_plus": _SOUP_PLUS,
    "openvla_magic_soup_plus_minus": _without(_SOUP_PLUS, "droid", "language_table")
    | {"fractal20220817_data": 1.0},
    "openvla_rtx": _without(_RT_X, _DOORS),
}
