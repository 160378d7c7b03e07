"""`jail undo`: going back to a checkpoint, through a stage that is made for the purpose."""
