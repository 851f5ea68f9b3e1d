# Pictures leave as PNG through Python, so the WebP and WebM libraries are never used.
set(SD_WEBP OFF CACHE BOOL "" FORCE)
set(SD_WEBM OFF CACHE BOOL "" FORCE)
# The arithmetic is in ggml, which keeps -O3. The code that builds its graphs is the slow part to compile.
if(PROJECT_NAME STREQUAL "stable-diffusion" AND NOT MSVC)
    cmake_language(DEFER CALL target_compile_options stable-diffusion PRIVATE -O1)
endif()
