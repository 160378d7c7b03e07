"""Addresses that exist only in a jail. 198.18.0.0/15 is reserved, and on no real network."""

NAME_SERVER = "127.0.0.53"
# With nothing but 127.0.0.1 and ::1, glibc's AI_ADDRCONFIG finds no address, even for localhost.
OWN = ("198.18.0.1", "fd6a:6169:6c00::1")
SOCKET = "name server"
