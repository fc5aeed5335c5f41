"""Measure veildex through its public API, beside its peers and the floors of the machine."""
