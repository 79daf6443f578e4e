"""Users' values on their way into columns.

`inputs` sorts what was passed into elements, batches and the rows of tables. `arrays` reads other libraries' arrays in
slabs, and `hugging_face` that library's datasets. `inference` finds a type for values that the type so far doesn't
hold. `collation` uses it to batch elements that are never stored.
"""
