"""Holding a jail: its plan, proxy, covers, stage and audit log. Private."""
