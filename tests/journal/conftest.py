import pytest

from ferrule.journal import open_journal


@pytest.fixture
def journal(journal_target):
    return open_journal(journal_target)
