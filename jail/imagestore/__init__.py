"""The images on disk. Not named `images`, since `jail.images` is a function."""
