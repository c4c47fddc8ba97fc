tinyfuse_library(report tinyfuse_ir)
tinyfuse_embed(tinyfuse_report page_styles ${CMAKE_CURRENT_SOURCE_DIR} *.css)
