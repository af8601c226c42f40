"""This package is the American Academy of Actuaries' economic scenario generator."""
