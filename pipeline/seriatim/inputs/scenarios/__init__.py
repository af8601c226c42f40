"""Economic scenarios: read from files in our own or a published layout, or generated."""

from seriatim.inputs.scenarios.opening import open_scenarios
from seriatim.inputs.scenarios.settings import DeterministicSettings, ScenarioSettings
from seriatim.inputs.scenarios.source import Scenarios, ScenarioSource
from seriatim.inputs.scenarios.writing import generate_scenarios, write_scenarios

__all__ = [
    "DeterministicSettings",
    "ScenarioSettings",
    "ScenarioSource",
    "Scenarios",
    "generate_scenarios",
    "open_scenarios",
    "write_scenarios",
]
