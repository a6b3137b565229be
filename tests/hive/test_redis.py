"""What the Redis board promises beyond the conformance suite."""

import os
import re
import signal
import socket
import subprocess
import threading
import traceback
from contextlib import ExitStack
from itertools import takewhile

import pytest

from shoal import BoardFull, BoardNotFound, Conflict, LeaseLost, ShoalError, TaskBus, Worker
from tests.hive.servers import DURABLE, Proxy, Redis, open_board, sentinel_for
from tests.support import eventually, free_port, program

SECRET = "hunter2-xyzzy"


def refusal(url, **options):
    with pytest.raises(ShoalError) as caught:
        open_board(url, **options)
    frames = traceback.TracebackException.from_exception(caught.value)
    frames.stack.clear()
    assert SECRET[:7] not in "".join(frames.format()) and "\n" not in str(caught.value)
    return str(caught.value)


def add_one(tx):
    tx.set("n", tx.get("n", 0) + 1)


def test_get_and_set_are_one_call_each():
    with Redis() as server, open_board(server.url) as board:
        board.set("a", 0)
        server.client.config_resetstat()
        for n in range(50):
            board.set("a", n)
            assert board.get("a") == n
        assert server.client.info("commandstats")["cmdstat_fcall"]["calls"] == 100


def test_a_host_and_a_port_stand_for_the_url():
    with Redis(port=free_port()) as server, open_board(server.url) as board:
        board.set("a", 1)
        with open_board(None, host="127.0.0.1", port=server.port) as same:
            assert same.get("a") == 1


def test_a_write_whose_reply_was_lost_is_made_once(server, board_name):
    with Proxy(server) as proxy, open_board(proxy.url, board_name) as board:
        version = board.set("n", 0)
        for write in (
            lambda: board.transact(add_one),
            lambda: board.set("n", 2) == version + 2 or pytest.fail("another version"),
            lambda: board.set_if_version("n", 3, version + 2) or pytest.fail("refused"),
        ):
            proxy.lose = True
            write()
            assert not proxy.lose and board.version("n") == version + board.get("n")
        proxy.lose = True
        assert board.get("n") == 3 and board.delete("n")


def test_a_request_that_arrives_after_its_repeat_does_nothing(server, board_name):
    with Proxy(server) as proxy, open_board(proxy.url, board_name) as board:
        board.set("mode", "first")
        proxy.delay = True
        board.set("mode", "old")
        version = board.set("mode", "new")
        with proxy.dial() as late:
            late.sendall(*proxy.delayed)
            assert late.recv(1) == b"$"
        assert (board.get("mode"), board.version("mode")) == ("new", version)


def test_a_watch_resumes_after_its_connections_are_cut():
    with Redis() as server, open_board(server.url) as board:
        board.declare("events", history=100)
        with board.watch("events") as changes:
            for n in range(20):
                if n % 5 == 0:
                    server.client.client_kill_filter(_type="normal", skipme=True)
                board.set("events", n)
            assert [changes.next(10).value for _ in range(20)] == list(range(20))
            assert changes.overruns == 0


def test_a_watcher_is_told_when_the_feed_was_trimmed_past_it(server, hive):
    hive.set("gone", 1)
    with hive.watch() as changes:
        hive.delete("gone")
        for n in range(3):
            hive.set("kept", n)
        server.client.xtrim(f"shoal:{{{hive.name}}}:feed", 1, approximate=False)
        told = [(c.key, c.kind, c.value, c.missed) for c in changes.batch(10)]
        assert told == [("gone", "delete", None, 0), ("kept", "set", 2, 2)]
        assert changes.overruns == 1


@pytest.mark.parametrize("ending", ["writes", "returns", "raises"])
def test_a_transaction_never_ends_on_what_it_only_recalled(server, hive, ending):
    def look(tx):
        value = tx.get("n")
        if ending == "writes":
            tx.set("copy", value)
        if ending == "raises" and value == 1:
            raise LookupError
        return value

    hive.transact(add_one)
    with open_board(server.url, hive.name) as other:
        other.set("n", 10)
    assert hive.transact(look) == 10
    assert hive.get("copy") == (10 if ending == "writes" else None)


def test_a_recalled_key_is_never_seen_beside_a_newer_one(server, hive):
    seen = []
    hive.transact(add_one)
    with open_board(server.url, hive.name) as other:
        other.transact(lambda tx: (tx.set("n", 2), tx.set("twin", 2)))
    hive.transact(lambda tx: seen.append((tx.get("n"), tx.get("twin"))))
    assert seen == [(2, 2)]


@pytest.mark.parametrize("meanwhile", ["nothing", "depended on", "cancelled"])
def test_a_result_that_is_given_on_a_guess_respects_what_others_did(server, hive, meanwhile):
    bus = TaskBus(hive)
    task = bus.submit("k")
    lease = bus.claim("w", ["k"])
    with open_board(server.url, hive.name) as board:
        other = TaskBus(board)
        if meanwhile == "cancelled":
            other.cancel(task)
            with pytest.raises(LeaseLost):
                lease.complete("late")
            return
        if meanwhile == "depended on":
            other.submit("next", after=[task])
        lease.complete("result")
        (facts,) = board.stats(keys=[bus._keys.done(task)])["keys"].values()
        assert other.result(task) == "result"
        assert (facts["ttl"] is None) == (meanwhile == "depended on")


def test_after_a_failover_that_loses_writes_versions_rise_and_leases_are_void():
    with ExitStack() as stack:
        ports = free_port(), free_port()
        old = stack.enter_context(Redis("--repl-diskless-sync-delay", "0", port=ports[0]))
        new = stack.enter_context(Redis("--replicaof", "127.0.0.1", str(old.port), port=ports[1]))
        eventually(lambda: new.client.info()["master_link_status"] == "up")
        proxy = stack.enter_context(Proxy(old))
        board = stack.enter_context(open_board(proxy.url))
        bus = TaskBus(board)
        task_id = bus.submit("job")
        lease = bus.claim("worker", ["job"])
        board.set("mode", "kept")
        fence = board.set("queen", "me", ephemeral=True)
        lock = board.write_lock("map")
        lock.__enter__()
        changes = stack.enter_context(board.watch("mode", "late"))
        written = old.client.info()["master_repl_offset"]
        eventually(lambda: new.client.info()["slave_repl_offset"] >= written)
        new.client.replicaof("no", "one")
        lost = [board.set("mode", n) for n in range(100)] + [board.set("late", 1)]
        eventually(lambda: "late" in [change.key for change in changes.batch(1)])
        proxy.target = new
        old.kill()

        assert board.get("mode") == "kept" and board.version("mode") > max(lost)
        assert "queen" not in board
        with pytest.raises(ShoalError, match="lapsed"):
            board.set("map", 1)
        lock.__exit__(None, None, None)
        assert not any(board.set_if_version("mode", "stale", version) for version in lost)
        assert board.set("queen", "another") > fence and board.set("fresh", 1) > max(lost)
        told = {change.key: (change.kind, change.value) for change in changes.batch(10)}
        assert told == {"late": ("delete", None), "mode": ("set", "kept")}
        with pytest.raises(LeaseLost):
            lease.complete("late")
        bus.claim("worker", ["job"], timeout=10).complete("again")
        assert bus.result(task_id) == "again" and board.check() == []


def test_a_primary_that_became_a_replica_serves_nothing():
    with Redis() as server, open_board(server.url, timeout=0) as board:
        board.set("a", 1)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            server.client.replicaof(*silent.getsockname())
            with pytest.raises(ConnectionError, match="it is a replica"):
                board.get("a")


@pytest.mark.parametrize("options", [DURABLE, ()], ids=["durable", "emptied"])
def test_a_handle_outlives_a_restart(options):
    with Redis(*options) as server, open_board(server.url) as board:
        version, epoch = board.set("a", 1), board.epoch
        with pytest.raises(Conflict), board.transaction() as tx:
            tx.set("a", tx.get("a") + 1)
            server.restart()
        assert (board.get("a"), board.epoch == epoch) == ((1, True) if options else (None, False))
        assert board.set("a", 2) > version


@pytest.mark.parametrize(
    "submit", [lambda bus: bus.submit("k"), lambda bus: bus.submit_many([("k", 1)])]
)
def test_a_bus_outlives_a_server_that_restarts_empty(submit):
    with Redis() as server, open_board(server.url) as board:
        bus = TaskBus(board, max_tasks=1)
        for _ in range(3):
            submit(bus)
            bus.claim("w", ["k"]).complete()
        server.restart()
        submit(bus)
        with pytest.raises(BoardFull):
            submit(bus)
        assert bus.claim("w", ["k"]).task.attempt == 1


def test_a_paused_holder_loses_what_it_owned_with_its_lease(server, hive):
    with open_board(server.url, hive.name, lease=0.2) as board:
        if (pid := os.fork()) == 0:
            try:
                board.set("up", True, ephemeral=True)
                with board.write_lock("map"):
                    board.set("was up", True)
                    signal.raise_signal(signal.SIGSTOP)
            finally:
                os._exit(0)
        try:
            os.waitpid(pid, os.WUNTRACED)
            with hive.write_lock("map") as lock:
                assert lock.recovered and "up" not in hive
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def test_a_full_server_refuses_writes_and_still_reads_and_deletes():
    with Redis() as server, open_board(server.url) as board:
        board.set("big", bytes(8 << 20))
        server.client.config_set("maxmemory", "6mb")
        with pytest.raises(BoardFull, match="maxmemory"):
            board.set("more", 1)
        with open_board(server.url) as newcomer:
            assert newcomer.keys() == ["big"] and newcomer.delete("big")
        server.client.client_kill_filter(_type="normal", skipme=True)  # They keep large buffers.
        server.client.config_set("maxmemory", "100mb")
        assert board.set("more", 1) and board.check() == []


def test_workers_share_a_bus(server, hive):
    bus = TaskBus(hive)
    ids = [bus.submit("square", n) for n in range(300)]
    total = bus.submit("sum", after=ids[:10])
    handlers = {"square": lambda t: t.payload**2, "sum": lambda t: sum(t.inputs.values())}
    with ExitStack() as stack:
        for _ in range(3):
            worker = Worker(
                TaskBus(stack.enter_context(open_board(server.url, hive.name))), handlers
            )
            (thread := threading.Thread(target=worker.run)).start()
            stack.callback(thread.join)
            stack.callback(worker.stop)
        assert [bus.result(each, 60) for each in ids] == [n * n for n in range(300)]
        assert bus.result(total, 60) == 285
    assert {task.attempt for task in bus.tasks()} == {1} and hive.check() == []


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        f"http://:{SECRET}@127.0.0.1",
        f"redis://:{SECRET}/x@127.0.0.1",
        f"redis://:{SECRET}#x@127.0.0.1",
        f"redis://:{SECRET}?x@127.0.0.1",
        f"redis://user:{SECRET}",
        f"redis://:{SECRET}@127.0.0.1:99999",
        f"redis://:{SECRET}@127.0.0.1:1/first",
        f"redis://:{SECRET}@127.0.0.1:1?colour=red",
        f"redis://:{SECRET}@127.0.0.1:1,127.0.0.1:2",
        f"redis+sentinel://:{SECRET}@127.0.0.1:1",
        "unix://relative.sock",
    ],
)
def test_a_malformed_url_is_refused_without_quoting_it(url):
    assert "cannot be read" in refusal(url)


@pytest.mark.parametrize("scheme", ["redis", "rediss", "redis+sentinel", "redis+cluster"])
def test_a_server_that_is_down_is_named_without_its_password(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}" + "/main" * ("sentinel" in scheme)
        why = refusal(f"{scheme}://me:{SECRET}@{place}")
    assert f"{scheme}://{place} cannot be reached" in why


def test_passwords_and_users():
    with Redis(password=SECRET, port=free_port()) as server:
        rights = "~shoal:{board}*", "+@all", "-@dangerous", "+info"
        server.client.execute_command("ACL", "SETUSER", "node", "on", f">{SECRET}@", *rights)
        place = f"127.0.0.1:{server.port}"
        for login in "", f":{SECRET}x@", f"nobody:{SECRET}@":
            assert "refused the login" in refusal(f"redis://{login}{place}")
        for login in f"node:{SECRET}%40@", f":{SECRET}@":
            with open_board(f"redis://{login}{place}") as board:
                assert board.set("a", 1, ttl=9, ephemeral=True) and board.stats()["key_count"]
                assert SECRET not in repr(board)
        assert "permissions" in refusal(f"redis://node:{SECRET}%40@{place}", name="another")


def test_tls_checks_the_certificate(tmp_path):
    key, cert, port = tmp_path / "key", tmp_path / "cert", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    request += f"-addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {cert}"
    subprocess.run([program("openssl"), *request.split()], check=True, capture_output=True)
    tls = f"--tls-port {port} --tls-cert-file {cert} --tls-key-file {key} --tls-auth-clients no"
    with Redis(*tls.split()):
        assert "certificate verify failed" in refusal(f"rediss://127.0.0.1:{port}")
        with open_board(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}") as board:
            assert board.set("a", 1)
        by_another_name = f"rediss://localhost:{port}?ssl_ca_certs={cert}"
        assert "Hostname mismatch" in refusal(by_another_name)
        for waiver in "ssl_check_hostname=false", "ssl_cert_reqs=none":
            open_board(f"{by_another_name}&{waiver}").close()


def test_a_sentinel_names_the_primary():
    with Redis(port=free_port()) as primary, sentinel_for(primary) as sentinel:
        assert "no sentinel names" in refusal(f"redis+sentinel://127.0.0.1:{sentinel.port}/other")
        with open_board(f"redis+sentinel://127.0.0.1:{sentinel.port}/main") as board:
            board.set("a", 1)
        with open_board(primary.url) as board:
            assert board.get("a") == 1


def test_a_sentinel_takes_an_acl_user_and_says_when_it_refuses_one():
    with Redis(port=free_port()) as primary, sentinel_for(primary) as sentinel:
        rights = "on", f">{SECRET}", "+sentinel|get-master-addr-by-name"
        sentinel.client.execute_command("ACL", "SETUSER", "asker", *rights)
        sentinel.client.execute_command("ACL", "SETUSER", "mute", *rights[:2])
        sentinel.client.execute_command("ACL", "SETUSER", "default", "off")
        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main?"
        login = "sentinel_username={}&sentinel_password={}".format
        with open_board(url + login("asker", SECRET)) as board:
            assert board.set("a", 1)
        for wrong in "", login("asker", f"{SECRET}x"), f"sentinel_password={SECRET}":
            assert "refused the login" in refusal(url + wrong)
        assert "no permissions" in refusal(url + login("mute", SECRET))


def test_no_function_calls_info_which_managed_servers_refuse():
    with Redis() as server, server.client.monitor() as monitor:
        with open_board(server.url) as board:
            assert board.stats()["memory"]["used"] > 0
        server.client.echo("the end")
        lines = takewhile(lambda x: b"the end" not in x, iter(monitor.connection.read_response, 0))
        calls = {re.search(rb'\[0 (\w+).*?\] "(\w+)', line).groups() for line in lines}
    assert {(b"unix", b"INFO"), (b"lua", b"HSET")} <= calls and (b"lua", b"INFO") not in calls


def test_the_feed_of_users_keys_leaves_out_shoals_and_tells_of_trimming(server, hive):
    with hive.watch_user_keys(["[ab]*.alarm"], {}) as changes:
        hive.set("shoal.x.alarm", 1)
        hive.set("a.alarm", 1, ttl=0.01)
        assert (first := changes.next(10)).key == "a.alarm"
        eventually(lambda: "a.alarm" not in hive)
        assert first.kind == "expire" or changes.next(10).kind == "expire"  # it may look too late
        feed = f"shoal:{{{hive.name}}}:userfeed"
        assert server.client.xlen(feed) == 2
        for n in range(3):
            hive.set(f"b{n}.alarm", n)
        # As if 16,384 later writes had pushed those three out.
        floor, serial = server.client.xrevrange(feed, count=1)[0][0].split(b"-")
        with server.client.pipeline() as pipe:
            for n in range(1, 16_385):
                pipe.xadd(feed, {"": ""}, b"%b-%d" % (floor, int(serial) + n), 16_384, False)
            pipe.execute()
        assert [change.value for change in changes.batch(10)] == [0, 1, 2]
        assert changes.overruns == 1


def test_what_is_not_redis_is_named_as_such():
    def answer():
        with listener.accept()[0] as client:
            client.recv(4096)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        assert "is not Redis" in refusal(f"redis://127.0.0.1:{listener.getsockname()[1]}")


def test_a_server_without_functions_is_refused():
    with Redis("--rename-command", "FCALL", "") as server:
        assert "needs Redis 7" in refusal(server.url)


def test_an_absent_or_newer_board_is_refused_by_name(server, hive):
    with pytest.raises(BoardNotFound, match="nowhere"):
        open_board(server.url, "nowhere", create=False)
    server.client.hset(f"shoal:{{{hive.name}}}", "format", 2)
    assert "format 2" in refusal(server.url, name=hive.name)
