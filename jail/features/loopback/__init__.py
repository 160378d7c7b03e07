"""What every jail has of a network: its own addresses, and a name server that forwards nothing."""
