"""The classes behind the names in `jail.__all__`. Private: import them from `jail`."""
