"""What a profile says: the model, its file format and its rules. Private."""
