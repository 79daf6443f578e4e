"""Tables as elements, and elements as Arrow's tables. Only `origins`, `rows` and `frames` work without pyarrow."""
