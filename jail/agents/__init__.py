"""Tools for agents, served from an open jail."""
