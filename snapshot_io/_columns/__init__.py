"""Values in memory, with no knowledge of schemas.

`coercion` turns a user's value into an array of one of the `dtypes`, and `foreign` does the same for another library's
column. `columns` holds such arrays for many elements, as the formats store them. `containers` and `batches` are what
users get back where one array won't do.
"""
