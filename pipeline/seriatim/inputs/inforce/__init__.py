"""Workers read rows with `extract.py` and resolve them with `policies.py`. `check.py` checks them first."""
