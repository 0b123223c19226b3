"""Model backends: the provider table, and an encoder and a decoder for each wire protocol.

Encoders and decoders do no I/O. Only `http_backend` uses the network.
"""
