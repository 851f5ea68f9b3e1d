"""What a second replica costs in cached tokens, and what a remote worker costs in time per token."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import median
from typing import Final

from benchmarks.chat import Client, Message, said
from benchmarks.cluster.ray_cluster import ADDRESS, RayCluster
from benchmarks.harness import Llamayard, pulled, wait_for
from benchmarks.race import texts
from gateway import machine

AGENTS: Final = 10


def gateway(cluster: RayCluster, **settings: object) -> Llamayard:
    # With no saved prefixes, a cached token can come only from the replica that computed it.
    server = Llamayard(THREADS=machine.cpu_threads(), PROMPT_CACHE_DISK=0, **settings)
    server.command, server.env = cluster.gateway_command, {**server.env, **cluster.environment}
    return server


def add_model(server: Llamayard, name: str, **config: object) -> Client:
    server.add_model(name, pulled("smollm2") / "smollm2.gguf", context_size=4096, **config)
    return Client(server.port, name)


def start_replicas(server: Llamayard, client: Client, count: int) -> None:
    def all_are_ready() -> bool:
        client.ask_at_once([[said("user", "Hi")]] * 2 * count, 4)
        return [worker["state"] for worker in server.http.get("/admin/workers").json()] == ["ready"] * count

    wait_for(all_are_ready, f"{count} replicas")


def cached_tokens(client: Client, words: int, at_once: int) -> int:
    """The `agents` workload: the tokens that the second turns did not compute again."""
    random = Random(at_once)
    chats = [[said("user", f"{texts.prose(random, words)}\nGive the gist.")] for _ in range(AGENTS)]

    def take_turn(chat: list[Message]) -> int:
        reply = client.ask(chat, 8)
        chat += [said("assistant", reply.text), said("user", "Go on.")]
        return int(reply.usage["prompt_tokens_details"]["cached_tokens"])

    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(take_turn, chats))
        # In another order, so that taking the replicas in turn would not pass.
        return sum(threads.map(take_turn, random.sample(chats, AGENTS)))


def compare_replicas(server: Llamayard, words: int) -> None:
    cached = {}
    for count in (1, 2):
        client = add_model(server, f"agents{count}", replicas=count, threads=1)
        start_replicas(server, client, count)
        cached[count] = {at_once: cached_tokens(client, words, at_once) for at_once in (1, AGENTS)}
        server.http.post(f"/admin/models/{client.model}/unload").raise_for_status()
    for at_once, one in cached[1].items():
        two = cached[2][at_once]
        print(
            f"agents, {at_once} at once: {one} cached tokens on one replica, {two} on two ({two / one:.1%})"
        )


def compare_time_per_token(local: Llamayard, remote: Llamayard, rounds: int) -> None:
    """The two take turns on the same requests, so that the machine's noise falls on both."""
    clients = [add_model(server, "decode") for server in (local, remote)]
    pairs = []
    for number in range(rounds + 1):
        chat, order = texts.story_request(Random(number)), clients[:: 1 if number % 2 else -1]
        times = {client: client.ask(chat, 64, ignore_eos=True).ms_per_later_token for client in order}
        pairs.append([times[client] for client in clients])
    here, there = map(median, zip(*pairs[1:], strict=True))
    added = median(far / near for near, far in pairs[1:]) - 1
    print(f"ms per token: {here:.2f} local, {there:.2f} remote; median of {rounds} pairs {added:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="shorter prompts, and fewer rounds")
    short = parser.parse_args().short
    pulled("smollm2")
    with RayCluster(cpus_per_node=machine.cpu_threads()) as cluster:
        cluster.add_nodes(2)
        with gateway(cluster) as local, gateway(cluster, RAY_ADDRESS=ADDRESS) as remote:
            compare_replicas(remote, 50 if short else 200)
            compare_time_per_token(local, remote, 5 if short else 21)


if __name__ == "__main__":
    main()
