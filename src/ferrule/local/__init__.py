"""The embedded model: llama.cpp's server in this process, with no key and no compiler."""

from ferrule.local.backend import LocalBackend

__all__ = ["LocalBackend"]
