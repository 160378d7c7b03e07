"""The programs on the caller's PATH: their code, never their settings."""
