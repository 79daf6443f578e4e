"""Writers, and the protocol that commits their files."""
