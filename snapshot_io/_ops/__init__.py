"""Operations on whole snapshots, a file for each, built on the public read and write paths."""
