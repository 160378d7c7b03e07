"""The workspace's secret files: which they are, and what a jail reads in their place."""
