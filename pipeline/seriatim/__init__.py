"""Stochastic reserves and claim assignment."""
