"""The events and inputs that several products share."""
