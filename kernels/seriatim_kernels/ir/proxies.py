"""The policy, month, state and built-in functions that an event sees while it is recorded."""

from seriatim_kernels.ir.purity import rebound
from seriatim_kernels.ir.tracer import StateProxy, month_proxy, policy_proxy

__all__ = ["StateProxy", "month_proxy", "policy_proxy", "rebound"]
