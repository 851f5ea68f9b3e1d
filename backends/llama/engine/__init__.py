"""The engine that generates text, with continuous batching.

preprocess turns a request into sequences, and core runs the loop over them. In each step the scheduler builds
a batch and model_runner decodes and samples it. Chunked prefill is in planner, preemption in scheduler,
prefix caching in admission and the cache package, and speculative decoding in speculator.
"""
