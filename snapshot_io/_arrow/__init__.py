"""The bridge to Arrow.

`types` picks the Arrow type of a field, `encoding` builds arrays of that type, and `decoding` goes the other way.
`annotations` notes what Arrow's types can't say, and `origins` remembers the types that columns came with. Only
`origins` can be imported without pyarrow.
"""
