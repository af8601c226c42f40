from seriatim.runs.record import METHOD_VERSION as METHOD_VERSION
from seriatim.runs.record import describe as describe
