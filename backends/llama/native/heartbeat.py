"""Progress from inside one graph, which on a CPU can take longer than the stall watchdog waits."""

from typing import Final

from backends.llama.native.library import lib
from backends.threads.governor import governor

_NODES_PER_BEAT: Final = 32


class Heartbeat:
    """Give `callback` to llama.cpp as `cb_eval`, and keep this object for as long as that may run."""

    def __init__(self) -> None:
        self.beats = 0
        self._nodes = 0
        self.callback = lib.ggml_backend_sched_eval_callback(self._on_node)

    def _on_node(self, _node: object, is_asking: bool, _data: object) -> bool:
        """ggml first asks of each node whether to call back after computing it, and then calls back."""
        if is_asking:
            self._nodes += 1
            return self._nodes % _NODES_PER_BEAT == 0
        self.beats += 1
        governor.adapt()
        return True
