import asyncio
import sqlite3
from contextlib import closing

import pytest

from gateway.errors import YardError
from gateway.keys.caller import Caller, Limits
from gateway.keys.keyring import Keyring
from gateway.keys.store import KeyStore
from gateway.keys.usage import DAY_S, UsageLog, read_usage
from gateway.settings import Settings


def test_the_file_is_owner_only_and_holds_no_secret(tmp_path):
    store = KeyStore(tmp_path)
    key, secret = store.add("zoë@lab", True, Limits(("qwen*",), 10, 2))
    assert store.read() == [key]
    assert secret.removeprefix("lyd-").encode() not in store.path.read_bytes()
    assert store.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "limits", "param"),
    [
        *(
            (name, Limits(), "name")
            for name in ("", "a b", "a/b", "a\n", "-a", "x" * 65, "API_KEY", "(none)")
        ),
        ("ann", Limits(("",)), "models"),
        ("ann", Limits(("a",) * 65), "models"),
        ("ann", Limits(tokens_per_day=0), "tokens_per_day"),
        ("ann", Limits(max_parallel=2**70), "max_parallel"),
    ],
)
def test_a_refused_key_does_not_close_the_server(tmp_path, name, limits, param):
    store = KeyStore(tmp_path)
    with pytest.raises(YardError) as refused:
        store.add(name, False, limits)
    with pytest.raises(YardError, match="no key named"):
        store.remove(name)
    assert refused.value.param == param
    assert not Keyring(Settings(), store).requires_key


def test_keys_that_cannot_be_read_stop_the_start(tmp_path):
    store = KeyStore(tmp_path)
    store.add("ann", False, Limits())
    with closing(sqlite3.connect(store.path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(YardError, match="format version 2"):
        Keyring(Settings(), store)
    store.path.write_text("damaged " * 100)
    with pytest.raises(YardError, match=r"keys\.sqlite3 cannot be used"):
        Keyring(Settings(), store)


def test_a_running_server_follows_the_file_and_stays_closed_without_it(tmp_path):
    async def check():
        store, revoked = KeyStore(tmp_path), []
        keys = Keyring(Settings(), store)
        keys.on_revoked = revoked.extend
        assert keys.identify([]).manages
        secret = store.add("ann", False, Limits())[1].encode()
        await keys.refresh()
        ann = keys.identify([secret])
        assert (ann.name, ann.manages, keys.identify([])) == ("ann", False, None)
        store.path.unlink()
        await keys.refresh()
        assert (keys.identify([secret]), keys.identify([]), revoked) == (None, None, [ann.scope])

    asyncio.run(check())


@pytest.mark.parametrize("emptied", [Settings(api_keys=("a",)), Settings(admin_keys=("root",))])
def test_rereading_the_settings_never_opens_the_server(emptied):
    keys = Keyring(Settings(api_keys=("a",), admin_keys=("root",)))
    with pytest.raises(YardError, match="would open the server"):
        keys.replace_configured(emptied)
    assert (keys.identify([]), keys.identify([b"a"]).manages) == (None, False)


@pytest.mark.parametrize(
    ("pattern", "name", "allowed"),
    [
        ("qwen*", "qwen3", True),
        ("qwen*", "my-qwen", False),
        ("tiny:latest", "tiny", True),
        ("*t", "big:latest", False),
        ("sonnet[1m]", "sonnet[1m]", True),
    ],
)
def test_model_patterns(pattern, name, allowed):
    assert Limits((pattern,)).allows(name) is allowed


def test_a_quota_lasts_through_a_restart_and_ends_at_midnight(tmp_path):
    now, ann = [100 * DAY_S - 90.5], Caller("ann", limits=Limits(tokens_per_day=10))

    async def check():
        usage = UsageLog(tmp_path, lambda: now[0])
        usage.add("ann", "m", {"requests": 1, "prompt_tokens": 6, "cached_tokens": 5, "completion_tokens": 3})
        usage.check_quota(ann)
        usage.add("ann", "m", {"completion_tokens": 1})
        await usage.save()
        usage = UsageLog(tmp_path, lambda: now[0])
        with pytest.raises(YardError, match="has used 10 tokens") as refused:
            usage.check_quota(ann)
        assert refused.value.retry_after_s == 91
        now[0] += 3600
        usage.check_quota(ann)
        usage.add("ann", "m", {"requests": 1})
        assert [[row["requests"] for row in await usage.rows(s)] for s in (60, DAY_S)] == [[1], [2]]

    asyncio.run(check())


def test_usage_that_cannot_be_saved_is_kept_for_the_next_try(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("gateway.keys.usage.SAVE_AFTER_S", 0.01)

    async def check():
        (state := tmp_path / "state").touch()
        usage = UsageLog(state)
        usage.add("ann", "m", {"requests": 1})
        await usage.save()
        await asyncio.sleep(0.05)
        state.unlink()
        # No further request is needed for that try.
        async with asyncio.timeout(30):
            while not read_usage(state, 0):
                await asyncio.sleep(0.01)
        assert [row["requests"] for row in read_usage(state, 0)] == [1]

    asyncio.run(check())
    assert "counted only in memory" in caplog.text
