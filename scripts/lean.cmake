# llama-cpp-python forces llama.cpp's `common` library on, yet binds none of it.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
