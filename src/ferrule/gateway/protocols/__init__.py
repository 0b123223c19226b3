"""The server side of each protocol: a request parser and a response writer. No I/O."""
