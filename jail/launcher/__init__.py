"""What runs inside a jail's namespaces. Private.

The launcher builds the jail's tree, confines itself and spawns each command. It stays outside the
pid namespace, so no command can see or signal it.
"""
