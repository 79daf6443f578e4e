"""Training programs that report which elements they were given. The tests run them on ranks and judge the reports."""
