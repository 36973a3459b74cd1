cmake_minimum_required(VERSION 3.26)
project(meshrdma LANGUAGES C)

option(MESHRDMA_REQUIRE_RDMA "Fail if the libibverbs headers are missing" OFF)
option(MESHRDMA_REQUIRE_LTO "Fail if the compiler cannot optimise at link time" OFF)
option(MESHRDMA_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)
include(CheckIPOSupported)
check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION OUTPUT why_no_lto)
if(MESHRDMA_REQUIRE_LTO AND NOT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  message(FATAL_ERROR "Link-time optimisation is required: ${why_no_lto}")
endif()

include_directories(csrc)
add_compile_definitions(_GNU_SOURCE=1 PY_SSIZE_T_CLEAN)
add_compile_options(-Wall -Wextra -Wshadow -fno-plt -fno-semantic-interposition
                    $<$<BOOL:${MESHRDMA_WERROR}>:-Werror>)

# The data plane is a library of its own, free of Python, which all the extension modules share.
file(GLOB engine_sources CONFIGURE_DEPENDS csrc/*/*.c)
list(FILTER engine_sources EXCLUDE REGEX "/csrc/python/[^/]*$")
add_library(meshrdma_engine SHARED ${engine_sources})
target_link_libraries(meshrdma_engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS meshrdma_engine LIBRARY DESTINATION meshrdma)

function(add_extension name folder destination engine_path)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  python_add_library(${name} MODULE USE_SABI 3.11 WITH_SOABI ${sources})
  target_link_libraries(${name} PRIVATE meshrdma_engine ${ARGN})
  # CPython's calling conventions fix the parameters, needed or not.
  file(GLOB bindings ${folder}/module*.c csrc/python/*.c)
  set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -Wno-unused-parameter)
  set_target_properties(${name} PROPERTIES C_VISIBILITY_PRESET hidden INSTALL_RPATH ${engine_path})
  install(TARGETS ${name} LIBRARY DESTINATION ${destination})
endfunction()

function(add_transport name)
  add_extension(_${name} csrc/transports/${name} meshrdma/_transports "$ORIGIN/.." ${ARGN})
endfunction()

add_extension(_core csrc/python meshrdma "$ORIGIN")

# Each folder is a transport. One that needs a library says so in a CMakeLists.txt of its own.
file(GLOB transports CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc/transports csrc/transports/*)
foreach(name ${transports})
  if(EXISTS ${PROJECT_SOURCE_DIR}/csrc/transports/${name}/CMakeLists.txt)
    include(csrc/transports/${name}/CMakeLists.txt)
  else()
    add_transport(${name})
  endif()
endforeach()
