"""Thin wrappers over kernel interfaces, under their kernel names. Private.

The only home of ctypes, python-prctl and pyseccomp. It imports nothing else of ours.
"""
