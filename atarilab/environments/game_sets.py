"""The sets of Atari games that papers report on."""

_ATARI57 = """
    alien amidar assault asterix asteroids atlantis bank_heist battle_zone beam_rider berzerk bowling boxing breakout
    centipede chopper_command crazy_climber defender demon_attack double_dunk enduro fishing_derby freeway frostbite
    gopher gravitar hero ice_hockey jamesbond kangaroo krull kung_fu_master montezuma_revenge ms_pacman name_this_game
    phoenix pitfall pong private_eye qbert riverraid road_runner robotank seaquest skiing solaris space_invaders
    star_gunner surround tennis time_pilot tutankham up_n_down venture video_pinball wizard_of_wor yars_revenge zaxxon
"""
_ATARI100K = """
    alien amidar assault asterix bank_heist battle_zone boxing breakout chopper_command crazy_climber demon_attack
    freeway frostbite gopher hero jamesbond kangaroo krull kung_fu_master ms_pacman pong private_eye qbert road_runner
    seaquest up_n_down
"""

SETS = {
    "atari57": _ATARI57.split(),
    # Kaiser et al. (2020)
    "atari100k": _ATARI100K.split(),
    # Aitchison et al. (2023)
    "atari5": ["battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert"],
    # Burda et al. (2018)
    "hard-exploration": ["gravitar", "montezuma_revenge", "pitfall", "private_eye", "solaris", "venture"],
}


def members(name: str) -> list[str]:
    """The games of the set `name`, in any letter case. Empty if there is no such set."""
    return list(SETS.get(name.lower().replace("_", "-"), ()))
