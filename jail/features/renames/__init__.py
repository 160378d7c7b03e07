"""Help for the rename of a directory in an overlay's lower layer, which the kernel refuses."""
