"""Orders, which say which element comes where: index arithmetic with no I/O.

`base` defines an `Order`, and each other file is a kind of order that wraps others. All that is random comes from
`permutation`.
"""
