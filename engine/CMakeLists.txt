tinyfuse_library(engine tinyfuse_passes tinyfuse_codegen tinyfuse_runtime tinyfuse_report tinyfuse_export
                 tinyfuse_text)
tinyfuse_embed(tinyfuse_engine embedded_models ${PROJECT_SOURCE_DIR}/models *.json)
add_subdirectory(library)
