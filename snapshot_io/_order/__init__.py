"""Which element comes where: index arithmetic with no I/O."""
