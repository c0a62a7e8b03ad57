"""Aborts a trainer's samples from outside, as an operator or another client of its server might."""

import threading
import time

from tests.tiny import state_of


def abort_next_calls(engine, count=1):
    """Return the list of how many requests each abort ended."""
    generate, ended, turn = engine.generate, [], threading.Lock()

    def abort(is_paused):
        engine.pause_generation("retract")
        is_paused.set()
        while not state_of(engine)["num_waiting_reqs"]:
            time.sleep(0.01)
        ended.append(engine.abort_request(abort_all=True))
        engine.continue_generation()

    def disturbed(*arguments, **options):
        with turn:
            if len(ended) >= count:
                return generate(*arguments, **options)
            is_paused = threading.Event()
            (outsider := threading.Thread(target=abort, args=[is_paused])).start()
            is_paused.wait()
            replies = generate(*arguments, **options)
            outsider.join()
            return replies

    engine.generate = disturbed
    return ended
