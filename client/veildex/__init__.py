"""veildex: protect biometric templates, keep them in a gallery, and say who a probe is."""
