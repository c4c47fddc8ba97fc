# The library's own objects, since the shared library hides its driver from a spy.
tinyfuse_device_tests(leaks tinyfuse_api tinyfuse_engine)
tinyfuse_runs_binary(leaks)
# A thread's cache of freed memory, and each further arena, would count as in use.
set_property(TEST leaks_simulator leaks_gpu APPEND PROPERTY
  ENVIRONMENT GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1)
# Another test would change the card's free memory.
set_tests_properties(leaks_gpu PROPERTIES RUN_SERIAL ON)
