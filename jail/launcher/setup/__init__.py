"""The launcher while it builds the jail. It has every capability in the jail's namespaces."""
