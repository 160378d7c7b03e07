class NotCarried(Exception):
    """A setting cannot hold in the jail, so its tool must download nothing there.

    The message is for the user. It quotes no value, since any may be a secret.
    """
