"""HTTP on libcurl, blocking and async. Nothing here knows about models.

`route` resolves proxies and certificates, and `transfer` holds all per-request logic.
`blocking` and `aio` only wait for sockets.
"""
