"""Each worker of the kit's private Ray cluster imports this module first."""

from vllm.plugins import load_general_plugins

from vllm_spyre_tests._vllm import compilations, rendezvous

load_general_plugins()  # one of them may name the platform's Ray resource
rendezvous.confine()
compilations.announce_from_now_on()
