"""Make every model, whatever its name, play one script."""

from ferrule.testing import _ScriptedBackend


def script_all_models(monkeypatch, *replies):
    script = _ScriptedBackend(replies)
    monkeypatch.setattr("ferrule.model.create_backend", lambda name, params, **options: script)
    return script
