# Compiler options for a project's copy of ggml. Call it once ggml's targets exist.
function(llamayard_ggml_options)
    get_target_property(folder ggml-base SOURCE_DIR)
    # GCC 12 declares that _tile_loadconfig reads 8 of the tile config's 64 bytes, so both of its dead
    # store passes drop the row sizes, and the first AMX instruction dies of SIGILL (llama.cpp#26954).
    set_property(SOURCE ${folder}/ggml-cpu/amx/mmq.cpp TARGET_DIRECTORY ggml-base APPEND
        PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-dse;-fno-dse>")
    # These files do no arithmetic, and are slow to optimise.
    set(bookkeeping ggml-backend-meta.cpp ggml-backend-reg.cpp ggml-opt.cpp gguf.cpp)
    list(TRANSFORM bookkeeping PREPEND ${folder}/)
    set_property(SOURCE ${bookkeeping} TARGET_DIRECTORY ggml-base APPEND PROPERTY COMPILE_OPTIONS -O1)
endfunction()
