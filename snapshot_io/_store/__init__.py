"""What both formats share on disk: the metadata, run folders, the commit, and clearing up."""
