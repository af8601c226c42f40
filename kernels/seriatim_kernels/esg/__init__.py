"""The Academy's economic scenario generator."""
