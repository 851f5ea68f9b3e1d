# Makes a project's copy of ggml compile right. Call it once ggml's targets exist.
function(llamayard_ggml_options)
    get_target_property(folder ggml-base SOURCE_DIR)
    # GCC 12 declares that _tile_loadconfig reads 8 of the tile config's 64 bytes, so both of its dead
    # store passes drop the row sizes, and the first AMX instruction dies of SIGILL (llama.cpp#26954).
    set_property(SOURCE ${folder}/ggml-cpu/amx/mmq.cpp TARGET_DIRECTORY ggml-base APPEND
        PROPERTY COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-dse;-fno-dse>")
endfunction()
