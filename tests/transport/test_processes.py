"""The transport under fork, signals, gevent, Jupyter and event loop shutdown."""

import os
import signal
import sys
import threading

import nbclient
import nbformat
import pytest
from support.server import Reply, Server, create_completion, encode_event
from support.transport import (
    FINAL_CHUNK,
    HI,
    TEXT_CHUNK,
    create_server_context,
    run_script,
    start_script,
)

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires fork and signals")
IGNORE_FORK_WARNING = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"


@requires_posix
@pytest.mark.parametrize("call", ["complete()", "runner.run(acomplete())"])
def test_forked_child_neither_uses_nor_closes_the_parents_connection(
    authority, ca_file, call, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    code = f"""
import asyncio, gc, warnings
runner = asyncio.Runner()
{call}
if os.fork() == 0:
    warnings.simplefilter("ignore")  # The inherited loop is never closed.
    inherited_runner, runner = runner, asyncio.Runner()
    {call}
    runner.close()
    gc.collect()
    {"sys.exit()" if call == "complete()" else "os._exit(0)"}
assert os.wait()[1] == 0
{call}
runner.close()
"""
    with Server(HI, tls=create_server_context(authority)) as server:
        run_script(server, code, IGNORE_FORK_WARNING)
    before, child, after = (request.port for request in server.requests)
    assert before == after != child


@requires_posix
def test_forked_child_does_not_interrupt_the_parents_stream(authority, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    code = """
stream = backend.stream(request)
next(stream)
if os.fork() == 0:
    stream.close()
    sys.exit()
os.wait()
complete()
print(list(stream)[-1][-1].content, complete())
"""
    child_exited = threading.Event()

    def generate_chunks():
        yield encode_event(TEXT_CHUNK)
        child_exited.wait(30)
        yield encode_event(FINAL_CHUNK)

    replies = Reply(chunks=generate_chunks()), lambda _: child_exited.set() or HI
    with Server(*replies, tls=create_server_context(authority)) as server:
        assert run_script(server, code, IGNORE_FORK_WARNING) == "Hi Hi\n"
    assert server.requests[0].port == server.requests[2].port


@requires_posix
@pytest.mark.parametrize("call", ["complete()", "asyncio.run(acomplete())"])
def test_ctrl_c_interrupts_a_waiting_request(call):
    code = f"""
import asyncio, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    {call}
except KeyboardInterrupt:
    print("interrupted", {call})
"""
    is_received, is_done = threading.Event(), threading.Event()
    with (
        Server(lambda _: is_received.set() or is_done.wait(60), HI) as server,
        start_script(server, code) as process,
    ):
        assert is_received.wait(30)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("interrupted Hi\n", "")
        is_done.set()


@requires_posix
@pytest.mark.parametrize("exception", ["KeyboardInterrupt", "SystemExit"])
def test_signal_handlers_exception_propagates_from_libcurl_callbacks(exception):
    code = f"""
import signal
def raise_exception(*args): raise {exception}
signal.signal(signal.SIGALRM, raise_exception)
from ferrule.transport.blocking import send_request
send_request("GET", sys.argv[1], timeout=20)
for attempt in range(30):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0001 * (attempt + 1))
        for _ in range(200):
            send_request("GET", sys.argv[1], timeout=20)
        sys.stderr.write("not interrupted")
    except {exception}:
        pass
print(len(send_request("GET", sys.argv[1], timeout=20).body))
"""
    response = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\na\r\n" * 5000
    with Server(Reply(raw=[response + b"0\r\n\r\n"])) as server:
        assert run_script(server, code) == "5000\n"


def test_gevent_runs_blocking_requests_concurrently():
    barrier = threading.Barrier(20, timeout=20)
    code = """
greenlets = gevent.joinall([gevent.spawn(complete) for _ in range(20)], raise_error=True)
print(len({greenlet.value for greenlet in greenlets}))
with gevent.Timeout(0.1, False):
    print(complete())
"""
    with Server(lambda _: create_completion(str(barrier.wait()))) as server:
        setup = "import gevent.monkey; gevent.monkey.patch_all()"
        assert run_script(server, code, setup) == "20\n"
        server.replies = [HI]
        for _ in range(19):  # Releases the request that timed out.
            threading.Thread(target=barrier.wait).start()


def test_sync_and_async_requests_work_in_jupyter():
    with Server(HI) as server:
        source = f"""
import sys
sys.path[:0] = {sys.path!r}
from ferrule import Model
model = Model("openai:test", base_url={server.url!r}, api_key="none")
print(model.invoke("Hello").content, (await model.ainvoke("Hello")).content)
"""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
        nbclient.execute(notebook)
    assert "".join(output.text for output in notebook.cells[0].outputs) == "Hi Hi\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_descriptors_above_1023_are_supported():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
descriptors = [os.dup(0) for _ in range(1100)]
print(complete())
"""
    with Server(HI) as server:
        assert run_script(server, code) == "Hi\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_connections_close_with_their_event_loop():
    code = """
import asyncio, threading
def count_descriptors(): return len(os.listdir("/proc/self/fd"))
initial_count = count_descriptors()
for _ in range(3):
    asyncio.run(acomplete())
print(count_descriptors() - initial_count, threading.active_count())
"""
    with Server(HI) as server:
        assert run_script(server, code) == "0 1\n"


def test_loop_closed_without_shutdown_is_released():
    code = """
import asyncio, gc, weakref
loop = asyncio.new_event_loop()
loop.run_until_complete(acomplete())
loop.close()
loop = weakref.ref(loop)
asyncio.run(acomplete())
gc.collect()
print(loop())
"""
    with Server(HI) as server:
        assert run_script(server, code) == "None\n"


def test_exit_with_unfinished_streams_is_silent():
    code = """
import asyncio
async def start_stream():
    global async_stream
    await anext(async_stream := backend.astream(request))
asyncio.run(start_stream())
next(stream := backend.stream(request))
print("done")
"""
    is_done = threading.Event()

    def generate_chunks():
        yield encode_event(TEXT_CHUNK)
        is_done.wait(60)

    with Server(lambda _: Reply(chunks=generate_chunks())) as server:
        assert run_script(server, code) == "done\n"
        is_done.set()


def test_plain_request_imports_only_what_it_uses():
    with Server(HI) as server:
        modules = run_script(server, "complete(); print(*sys.modules)").split()
    unused = {"asyncio", "ctypes", "ssl"}
    unused |= {
        f"ferrule.providers.{name}" for name in ("anthropic", "openai_responses", "dashscope")
    }
    assert unused.isdisjoint(modules)
