"""Economic scenarios: read from files in our own or a published layout, or generated."""

from seriatim.inputs.scenarios.files import generate_scenarios, open_scenarios, write_scenarios
from seriatim.inputs.scenarios.settings import DeterministicSettings, ScenarioSettings
from seriatim.inputs.scenarios.source import Scenarios, ScenarioSource

__all__ = [
    "DeterministicSettings",
    "ScenarioSettings",
    "ScenarioSource",
    "Scenarios",
    "generate_scenarios",
    "open_scenarios",
    "write_scenarios",
]
