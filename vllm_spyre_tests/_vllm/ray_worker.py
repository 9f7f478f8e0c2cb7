"""What each worker of the private Ray imports first."""

from vllm_spyre_tests._vllm import rendezvous

rendezvous.confine()
