import time


def wait_for(condition, seconds=60, pause=0.01, details=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition never held\n{details()}"
        time.sleep(pause)
    return result
