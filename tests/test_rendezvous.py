"""A spawned worker of rank 0 opens torch's store, as in the versions of vLLM that meet over TCP."""

from vllm_spyre_tests._processes import CONTAINED, LAUNCHER, Child, Service

_ENGINE = """
import multiprocessing
import psutil
from vllm_spyre_tests._vllm import rendezvous

def worker(found):
    import torch.distributed
    store, _, _ = next(torch.distributed.rendezvous("tcp://127.0.0.1:0", 0, 1))
    found.put([c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"])

def main(wire):
    rendezvous.confine()
    spawning = multiprocessing.get_context("spawn")
    spawning.Process(target=worker, args=[found := spawning.Queue()]).start()
    wire.send(found.get(timeout=300))
"""


def test_the_store_of_a_spawned_worker_is_on_loopback(kit):
    kit.write("spawner.py", _ENGINE)
    launcher = Service(LAUNCHER, [], CONTAINED | {"PYTHONPATH": str(kit.folder)})
    child = Child(launcher.folder, "spawner:main", {}, grace=0)
    try:
        assert child.receive(400) == ["127.0.0.1"]
    finally:
        child.close()
        launcher.close()
