"""Hydra takes a fifth of a second to compose a config, and the tests ask for over a thousand.

So each choice of groups is composed once, and Hydra then applies the other overrides to a copy.
Commands that tests start as processes, and anything out of the ordinary, take the usual way.
"""

import copy
from functools import cache

from hydra import compose as afresh
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from satlab.config.compose import COMPOSE_ERRORS, GROUPS, STORED


@cache
def _remembered(name, lines, with_hydra=False):
    return afresh(name, list(lines), with_hydra)


def compose(name, lines, with_hydra=False):
    if name == STORED or any("searchpath" in line for line in lines):  # files that tests change
        return afresh(name, lines, with_hydra)
    if with_hydra or any("hydra" in line for line in lines):
        return copy.deepcopy(_remembered(name, tuple(lines), with_hydra))
    choices = [line for line in lines if line.lstrip("+~").partition("=")[0] in GROUPS]
    try:
        config = copy.deepcopy(_remembered(name, tuple(choices)))
        others = [line for line in lines if line not in choices]
        ConfigLoaderImpl._apply_overrides_to_config(
            OverridesParser.create().parse_overrides(others), config
        )
    except COMPOSE_ERRORS:
        return afresh(name, lines)
    return config
