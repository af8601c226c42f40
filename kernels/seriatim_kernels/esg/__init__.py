"""Economic scenario generators: the American Academy of Actuaries' model, and a risk-neutral one."""
