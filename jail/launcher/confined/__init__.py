"""The launcher after `confine`. It has no right that a command lacks."""
