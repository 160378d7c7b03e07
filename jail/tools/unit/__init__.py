"""`jail unit`: a hardened systemd unit for one jailed command."""
