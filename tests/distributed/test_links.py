"""The messaging between ranks. Each rank is a thread here, or a process where it must die."""

import multiprocessing
import os
import random
import signal
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
import zmq

import sidecar
from sidecar.distributed.group import Group
from sidecar.distributed.links import Links
from sidecar.distributed.transport import FollowerSocket, LeaderSocket, Rendezvous
from tests.ranks import free_port

KEY = "a secret of the tests"
LOCAL = Rendezvous("127.0.0.1", 0, KEY, is_encrypted=False)


@pytest.fixture(params=[False, True], ids=["plain", "encrypted"])
def rendezvous(request):
    return LOCAL._replace(is_encrypted=request.param)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def link(pool):
    """The links of all ranks, given rank 0's socket and where each other rank finds it."""
    made = []

    def link(leader, *others, timeout=30):
        others = others or [leader.rendezvous] * (leader.size - 1)
        joining = [
            pool.submit(FollowerSocket, rank, leader.size, each, 30)
            for rank, each in enumerate(others, 1)
        ]
        leader.accept(30)
        made.extend(Links(each, timeout) for each in [leader, *(one.result() for one in joining)])
        return made[-leader.size :]

    yield link
    for each in made:
        each.fail("the test is over")


def test_lanes_keep_their_order_while_all_ranks_send_at_once(link, pool, rendezvous):
    def talk(links, lane):
        sizes = random.Random(lane)
        for turn in range(200):
            padding = bytes(sizes.choice([0, 10, 100_000]))
            values = links.exchange(lane, [turn, links.rank, padding])
            assert values == [[turn, rank, padding] for rank in range(3)]

    ranks = link(LeaderSocket(3, rendezvous))
    for each in [pool.submit(talk, links, lane) for links in ranks for lane in "ab"]:
        each.result()


@pytest.mark.parametrize("culprit", [0, 2])
def test_all_ranks_learn_a_failures_cause_after_what_was_sent_before(link, rendezvous, culprit):
    ranks = link(LeaderSocket(3, rendezvous))
    ranks[culprit].send("lane", last_words := bytes(2**20))
    ranks[culprit].fail("no room")
    assert ranks[0 if culprit else 1].receive("lane", culprit) == last_words
    for links in ranks:
        with pytest.raises(sidecar.EngineStateError, match="^no room"):
            links.receive("another lane", 0 if links.rank else 1)


@pytest.mark.filterwarnings("ignore:a connection was turned away")
def test_only_a_rank_with_the_key_gets_in_or_is_heard(link, pool, rendezvous):
    leader = LeaderSocket(2, rendezvous)

    def knock():
        with socket.create_connection(leader.rendezvous[:2]) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with zmq.Context() as context, context.socket(zmq.DEALER) as keyless:
            hangups = keyless.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            keyless.connect(f"tcp://127.0.0.1:{leader.rendezvous.port}")
            with suppress(zmq.Again):  # it may have been turned away already
                keyless.send(b"no message of ours", zmq.NOBLOCK)
            assert hangups.poll(30_000) and not keyless.poll(0)
            keyless.disable_monitor()
            context.destroy(0)
        for wrong in ({"key": "another key"}, {"is_encrypted": not rendezvous.is_encrypted}):
            with pytest.raises(sidecar.ConfigError, match="the same SIDECAR_DIST_KEY"):
                FollowerSocket(1, 2, leader.rendezvous._replace(**wrong), 30)

    knocked = pool.submit(knock)
    with pytest.warns(UserWarning, match="turned away"), pytest.raises(ZeroDivisionError):
        leader.accept(30, lambda: 1 / (not knocked.done()))
    knocked.result()
    first, second = link(leader)
    knock()
    second.send("lane", "from the rank")
    assert first.receive("lane", 1) == "from the rank" and not second.failure


def test_an_encrypted_connection_shows_neither_the_key_nor_a_message(link, rendezvous):
    leader, seen = LeaderSocket(2, rendezvous), bytearray()

    def pass_on(source, target):
        with source:
            while data := source.recv(2**16):
                seen.extend(data)
                target.sendall(data)

    def tap(listener):
        with listener:
            ends = listener.accept()[0], socket.create_connection(leader.rendezvous[:2])
        for pair in (ends, ends[::-1]):
            ThreadPoolExecutor(1).submit(pass_on, *pair)  # an end that closes may raise in it

    listener = socket.create_server(("127.0.0.1", 0))
    tapped = rendezvous._replace(port=listener.getsockname()[1])
    threading.Thread(target=tap, args=[listener]).start()
    first, second = link(leader, tapped)
    first.send("lane", "a private prompt")
    assert second.receive("lane") == "a private prompt"
    assert (b"a private prompt" in seen) != rendezvous.is_encrypted and KEY.encode() not in seen


def test_ranks_that_are_missing_or_do_not_match_are_named(pool):
    leader = LeaderSocket(3, LOCAL)
    with pytest.raises(sidecar.EngineStateError, match=r"ranks \[1, 2\] did not join"):
        leader.accept(0.1)
    with pytest.raises(sidecar.ConfigError, match="cannot listen on '127.0.0.1'"):
        LeaderSocket(3, leader.rendezvous)
    joining = pool.submit(FollowerSocket, 1, 4, leader.rendezvous, 30)
    with pytest.raises(sidecar.ConfigError, match=r"tp_size and version are \[4"):
        leader.accept(30)
    for each in (leader, joining.result()):
        each.close()
    with pytest.raises(sidecar.EngineStateError, match="did not answer within 0.1 s"):
        FollowerSocket(1, 3, LOCAL._replace(port=free_port()), 0.1)


def test_rank_0_listens_only_where_it_is_told_and_offers_the_farthest_ranks_address(link):
    leader = LeaderSocket(3, LOCAL._replace(host="127.0.0.2"))
    listening = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
    assert [each.ip for each in listening if each.port == leader.rendezvous.port] == ["127.0.0.2"]
    leader.close()
    leader = LeaderSocket(3, LOCAL._replace(host="0.0.0.0", is_encrypted=True))
    ways = [leader.rendezvous._replace(host=host) for host in ("127.0.0.1", "127.0.0.2")]
    assert link(leader, *ways)[0].host == "127.0.0.2"


def idle_rank(rendezvous):
    links = Links(FollowerSocket(2, 3, rendezvous, 30), 30)
    if not (child := os.fork()):
        links.fail("a forked child has ended")
        os._exit(0)
    os.waitpid(child, 0)
    links.send("lane", "alive")
    links.has_failed.wait()


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "was lost"), (signal.SIGSTOP, "was silent for 1 s")]
)
def test_an_idle_rank_that_dies_or_freezes_is_named_to_all(pool, fault, cause):
    leader = LeaderSocket(3, LOCAL)
    rank = multiprocessing.get_context("fork").Process(target=idle_rank, args=[leader.rendezvous])
    rank.start()
    try:
        joining = pool.submit(FollowerSocket, 1, 3, leader.rendezvous, 30)
        leader.accept(30)
        ranks = Links(leader, 1 if fault == signal.SIGSTOP else 30), Links(joining.result(), 30)
        assert ranks[0].receive("lane", 2) == "alive"
        os.kill(rank.pid, fault)
        for links in ranks:
            assert links.has_failed.wait(20) and f"rank 2 {cause}" in links.failure
    finally:
        rank.kill()
        rank.join()


def test_a_forked_child_is_refused_at_once(link):
    def use_all():
        for links in ranks:
            with pytest.raises(sidecar.EngineStateError, match="parent of this forked process"):
                links.exchange("lane", "from the child")

    ranks = link(LeaderSocket(2, LOCAL), timeout=5)
    (child := multiprocessing.get_context("fork").Process(target=use_all)).start()
    child.join()
    ranks[1].send("lane", "from the parent")
    assert child.exitcode == 0 and ranks[0].receive("lane", 1) == "from the parent"


def test_links_end_while_a_finalizer_holds_up_the_receiving_thread(link):
    """A collected engine waits for its core's thread, and a collection can start anywhere."""
    has_ended = Future()

    class Interrupted(LeaderSocket):
        def _take(self):
            if ranks and not has_ended.done():
                (core := threading.Thread(target=ranks[0].fail, args=["collected"])).start()
                core.join(10)
                has_ended.set_result(not core.is_alive())
            super()._take()

    ranks = []
    ranks += link(Interrupted(2, LOCAL))
    assert has_ended.result(30)
    assert ranks[1].has_failed.wait(20) and ranks[1].failure == "collected"


def test_a_group_ends_where_no_thread_can_start(link, pool, monkeypatch):
    """As in an exit handler, on Python 3.12."""
    start, groups = threading.Thread.start, []

    def start_unless_exiting(thread):
        assert not groups, "can't create new thread at interpreter shutdown"
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_exiting)
    groups += [*pool.map(Group, link(LeaderSocket(2, LOCAL)), [torch.device("cpu")] * 2)]
    for each in groups:
        each.close()
        assert each._backend is None
