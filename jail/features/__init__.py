"""One package for each feature. Private. `jail/feature_table.py` says where each joins the core.

In a feature, the name of a file or folder says which process runs it:

    plan                the owner, while it plans. It only reads the host.
    owner               the process that opened the jail. It is not confined, and holds secrets.
    server              the fork server or a child of it. It is not confined, and holds no secret.
    launcher_setup      the launcher while it builds the jail, before it is confined.
    launcher_confined   the launcher under the rules of its jail, beside the commands.
    unpacker_confined   the process that reads an image, in a sandbox of its own.
    building            several, which that package's own first lines list.
    api, cli, client    the calling program, or the `jail` command. They are not confined.
    storage             any that is not confined: the feature's files in the state directory.
    messages            what its processes send each other.
"""
