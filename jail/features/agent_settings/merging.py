"""Joining tables of settings. Pure."""

from collections.abc import Container

from jail.features.agent_settings.bundle import Table


def laid_over(below: Table, above: Table, adding: Container[str] = ()) -> Table:
    """`above` wins. Lists under the keys in `adding` are joined instead."""
    result = dict(below)
    for key, new in above.items():
        old = below.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            new = laid_over(old, new, new.keys() if key in adding else adding)
        elif isinstance(old, list) and isinstance(new, list) and key in adding:
            new = old + [item for item in new if item not in old]
        result[key] = new
    return result


def updated(saved: Table, before: Table, now: Table, enforced: Table) -> Table:
    """What the agent has `saved`, with the user's changes from `before` to `now`.

    What is `enforced` comes back even if the user has not changed it.
    """
    result = dict(saved)
    for key in {**before, **now}:
        own, old, new = saved.get(key), before.get(key), now.get(key)
        if isinstance(own, dict) and isinstance(now.get(key, old), dict):
            result[key] = updated(own, _table(old), _table(new), _table(enforced.get(key)))
            if key not in now and not result[key]:
                del result[key]
        elif key not in now:
            result.pop(key, None)
        elif key in enforced and isinstance(own, list) and isinstance(new, list):
            users = new + (old if isinstance(old, list) else [])
            result[key] = new + [item for item in own if item not in users]
        elif key in enforced or key not in saved or new != old:
            result[key] = new
    return result


def _table(value: object) -> Table:
    return value if isinstance(value, dict) else {}
