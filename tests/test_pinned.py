"""The first release's batches come out byte for byte, and the states that it saved still resume."""

import json

import pytest
from pinned import FOLDER, LOADERS, STATES_ONLY, digest, epochs, stopped

PINS = json.loads((FOLDER / "pins.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:shape_mode=.resize. cuts")


@pytest.mark.parametrize("name", LOADERS)
def test_batches_and_states_are_those_of_the_release(name):
    assert epochs(LOADERS[name]()) == PINS[name]["epochs"]
    assert stopped(LOADERS[name]()) == (PINS[name]["state"], PINS[name]["rest"])
    resumed = LOADERS[name]()
    resumed.load_state_dict(PINS[name]["state"])
    assert digest(resumed) == PINS[name]["rest"]


@pytest.mark.parametrize("name", STATES_ONLY)
def test_a_state_saved_under_the_old_default_filter_loads(name):
    resumed = STATES_ONLY[name]()
    resumed.load_state_dict(PINS[name]["state"])
    assert digest(resumed) == stopped(STATES_ONLY[name]())[1]
