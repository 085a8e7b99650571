"""Long runs through faults: under full load, and with each recipe as it is shipped."""

from functools import partial

from bench.suites.soak import crowds, together
from bench.suites.soak.recipes import RECIPES

SCENARIOS = {"soak": crowds.soak} | {
    f"soak-{name}": partial(together.soak, recipe) for name, recipe in RECIPES.items()
}
