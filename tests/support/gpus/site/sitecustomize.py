"""Shows the simulated cards to any Python process that loads llama.cpp, and loads nothing in the others."""

import ctypes
import os
import sys


def attach_cards(event, arguments):
    if event == "ctypes.dlopen" and "libllama." in str(arguments[0]) and paths:
        driver = ctypes.CDLL(os.environ["SIMULATED_GPU_DRIVER"])
        while paths:
            driver.attach_card(os.fsencode(paths.pop(0)))


paths = [path for path in os.environ["SIMULATED_GPUS"].split(os.pathsep) if path]
sys.addaudithook(attach_cards)
