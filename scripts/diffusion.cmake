# Included in the build of stable-diffusion-cpp-python, as CMAKE_PROJECT_stable-diffusion_INCLUDE.
include(${CMAKE_CURRENT_LIST_DIR}/ggml.cmake)

# Pictures leave as PNG through Python, so the WebP and WebM libraries are never used.
set(SD_WEBP OFF CACHE BOOL "" FORCE)
set(SD_WEBM OFF CACHE BOOL "" FORCE)

cmake_language(DEFER CALL llamayard_ggml_options)
# The arithmetic is in ggml, which keeps -O3. The code that builds its graphs is the slow part to compile.
cmake_language(DEFER CALL target_compile_options stable-diffusion PRIVATE -O1)
