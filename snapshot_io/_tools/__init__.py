"""Operations on whole snapshots."""
