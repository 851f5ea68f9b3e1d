# Included in the build of llama-cpp-python, as CMAKE_PROJECT_llama.cpp_INCLUDE.
include(${CMAKE_CURRENT_LIST_DIR}/ggml.cmake)

# llama-cpp-python forces llama.cpp's `common` library on, yet binds none of it.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "" FORCE)
set(GGML_ALL_WARNINGS OFF CACHE BOOL "" FORCE)

# Compiles the target's remaining sources that match `pattern` as one file, so that their headers and
# templates are compiled once. CMake's own unity groups cannot each have an optimisation level.
function(llamayard_unity target name level pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    set(text "")
    foreach(source IN LISTS sources)
        cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} OUTPUT_VARIABLE path)
        cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${folder} OUTPUT_VARIABLE relative)
        if(relative MATCHES "^(${pattern})\\.cpp$")
            string(APPEND text "#include \"${path}\"\n")
            list(REMOVE_ITEM sources ${source})
        endif()
    endforeach()
    set(unity ${CMAKE_BINARY_DIR}/unity/${target}-${name}.cxx)
    file(CONFIGURE OUTPUT ${unity} CONTENT "${text}" @ONLY)
    set_property(SOURCE ${unity} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${level} -w)
    set_target_properties(${target} PROPERTIES SOURCES "${sources};${unity}" UNITY_BUILD OFF)
endfunction()

function(llamayard_options)
    llamayard_ggml_options()
    # The kernels are in ggml-cpu, which keeps -O3. Of ggml-base, only the quantisers do arithmetic.
    llamayard_unity(ggml-base rest -O1 "gguf|ggml-(backend-meta|opt)")
    target_compile_options(ggml-base PRIVATE -O2 -ftree-vectorize)
    target_compile_options(ggml PRIVATE -O0)
    # The linker keeps the first copy of a template, so the most optimised groups come first.
    # Loops over the vocabulary or the KV cache:
    llamayard_unity(llama loops -O2 "llama-(batch|kv-cache|sampler)")
    # The tokenizer, and the bookkeeping of each step. Files that define the same static names are kept apart.
    llamayard_unity(llama text -O1 "llama-(vocab|kv-cache-dsv4)|unicode")
    llamayard_unity(llama step -O1 "llama-(context|graph|hparams|io|kv-cache-.*|memory.*|moe-cache)")
    # Code that describes a graph, loads a model, or is never called:
    llamayard_unity(llama models -O0 "models/([g-k]|[m-z]).*")
    llamayard_unity(llama rest -O0 ".*")
    # Calls inside the library go direct, which wins back what the lower levels lose.
    target_compile_options(llama PRIVATE -fvisibility-inlines-hidden)
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
        target_link_options(llama PRIVATE LINKER:-Bsymbolic-functions)
    endif()
    if(TARGET mtmd)
        llamayard_unity(mtmd pixels -O2 "mtmd-image")
        # The helpers refuse to see mtmd's private headers.
        llamayard_unity(mtmd helpers -O0 "mtmd-helper.*")
        llamayard_unity(mtmd rest -O0 ".*")
    endif()

    set(here "$ORIGIN")
    if(APPLE)
        set(here "@loader_path")
    endif()
    foreach(target IN ITEMS llama mtmd ggml ggml-base ${GGML_AVAILABLE_BACKENDS})
        if(TARGET ${target})
            # A wheel has no links, so each version number would add a whole copy of the library.
            set_property(TARGET ${target} PROPERTY VERSION)
            set_property(TARGET ${target} PROPERTY SOVERSION)
            set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${here})
        endif()
    endforeach()
endfunction()

cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL llamayard_options)
