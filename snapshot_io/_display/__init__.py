"""Descriptions of a snapshot for people to read: a `preview` for the command line, and the HTML for a `notebook`."""
