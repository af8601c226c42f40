"""The American Academy of Actuaries' economic scenario generator."""
