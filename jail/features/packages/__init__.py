"""The user's settings for package managers, with the logins kept outside the jail."""
