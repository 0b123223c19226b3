import os

import pytest

from ferrule.local import prompt_cache
from ferrule.local.prompt_cache import PromptCache


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "a.gguf").touch()
    return PromptCache(tmp_path / "prompts", tmp_path / "a.gguf")


def store_prefix(cache, prefix):
    with cache.add_file(prefix) as name:
        (cache.directory / name).write_bytes(b"state")


def test_a_prefix_is_found_only_for_its_model_and_tokens(cache, tmp_path):
    store_prefix(cache, [1, 2])
    (tmp_path / "b.gguf").touch()

    assert cache.find_file([1, 2])
    assert not cache.find_file([1, 3])
    assert not PromptCache(cache.directory, tmp_path / "b.gguf").find_file([1, 2])


def test_a_corrupt_file_is_deleted(cache):
    store_prefix(cache, [1])
    (cache.directory / cache.find_file([1])).write_bytes(b"stale")

    assert not cache.find_file([1])
    assert not list(cache.directory.iterdir())


def test_the_least_recently_used_prefix_is_evicted(cache, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_BYTES", 10)
    for age in (1, 2):
        store_prefix(cache, [age])
        os.utime(cache.directory / cache.find_file([age]), (age, age))
    cache.find_file([1])

    store_prefix(cache, [3])

    assert [bool(cache.find_file([n])) for n in (1, 2, 3)] == [True, False, True]
