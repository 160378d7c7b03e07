"""What `jail undo` goes back to: a workspace's files and git state, before a jail or an apply."""
