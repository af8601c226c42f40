"""From the stochastic reserve to the reserve that is filed, before and after reinsurance."""
