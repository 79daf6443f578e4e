"""The stored formats, behind one Source and one Sink interface."""
