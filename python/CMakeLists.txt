# tinyfuse._core, the compiled part of the Python package. It holds the command line too.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(_core PROPERTIES UNITY_BUILD ${TINYFUSE_UNITY})
target_link_libraries(_core PRIVATE tinyfuse_cli)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core DESTINATION tinyfuse COMPONENT python)
