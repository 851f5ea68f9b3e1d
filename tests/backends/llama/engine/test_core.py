import threading

from backends.llama.engine.core import Engine
from tests.support.direct import Direct


def test_a_close_that_arrives_as_a_step_begins_stops_the_engine(tiny, monkeypatch):
    step, began = Engine._step, threading.Event()

    def step_after_close(engine):
        began.set()
        engine._wakeup.wait(60)
        return step(engine)

    monkeypatch.setattr(Engine, "_step", step_after_close)
    model = Direct(tiny())
    assert began.wait(60)
    closing = threading.Thread(target=model.close, daemon=True)
    closing.start()
    closing.join(10)
    assert not closing.is_alive()
