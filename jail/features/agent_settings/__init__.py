"""The user's set-up of Claude Code, Codex and Gemini CLI, and the machine's policy for them."""
