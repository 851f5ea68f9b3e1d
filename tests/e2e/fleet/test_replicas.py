from tests.support.server import wait_for
from tests.support.supervision import Stream, add_troubled


def chat_about(topic, *later):
    return [{"role": "user", "content": text} for text in (f"{topic} " * 300, *later)]


def active(server, model):
    return [worker["active"] for worker in server.workers(model)]


def start_both(server, model):
    streams = [Stream(server, model) for _ in range(3)]
    wait_for(lambda: [worker["state"] for worker in server.workers(model)] == ["ready"] * 2)
    for stream in streams:
        stream.close()
    wait_for(lambda: active(server, model) == [0, 0])


def test_replicas_start_only_as_load_asks(server):
    add_troubled(server, "elastic", replicas=2)
    for _ in range(3):
        server.chat("elastic", max_tokens=1)
    assert len(server.workers("elastic")) == 1
    start_both(server, "elastic")


def test_a_chat_stays_with_its_replica_until_that_one_is_much_busier(server):
    add_troubled(server, "sticky", replicas=2)
    start_both(server, "sticky")
    streams = [Stream(server, "sticky", chat_about("ships"))]
    home = active(server, "sticky").index(1)

    streams += [Stream(server, "sticky", chat_about("ships", f"Question {n}")) for n in range(4)]
    assert active(server, "sticky")[home] == 5

    streams.append(Stream(server, "sticky", chat_about("ships", "One more")))
    streams.append(Stream(server, "sticky", chat_about("gardens")))
    assert active(server, "sticky")[1 - home] == 2
    for stream in streams:
        stream.close()
