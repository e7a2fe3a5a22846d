# A made-up operator repository. It needs the options that real ones need, and its rules go stale as
# theirs do: copies are never deleted, and what is generated depends on nothing but its own existence.
cmake_minimum_required(VERSION 3.16)
project(math NONE)

set(ASCEND_COMPUTE_UNIT ascend910b CACHE STRING "The SOCs")
file(APPEND ${CMAKE_BINARY_DIR}/events "configure\n")
if(NOT IS_DIRECTORY "${ASCEND_INSTALL_PATH}" OR NOT CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "Give ASCEND_INSTALL_PATH and CMAKE_BUILD_TYPE")
endif()
if(ASCEND_OP_NAME STREQUAL "bad")
  message(FATAL_ERROR "No such operator")
endif()
if(NOT ENABLE_BINARY)
  return()
endif()

set(TBE ${CMAKE_BINARY_DIR}/tbe)
set(GENERATE python3 -IS ${CMAKE_SOURCE_DIR}/scripts/util/generate.py ${CMAKE_BINARY_DIR})
file(GLOB definitions ${CMAKE_SOURCE_DIR}/math/*/op_host/*_def.cpp)
if(ENABLE_GEN_ACLNN)
  execute_process(COMMAND ${GENERATE} define ${definitions})
endif()

set(copying COMMAND mkdir -p ${TBE}/ascendc/common
  COMMAND cp -r ${CANN_3RD_LIB_PATH}/opbase/pkg_inc/op_common/atvoss ${TBE}/ascendc/common
  COMMAND cp -r ${CMAKE_SOURCE_DIR}/common/inc/op_kernel/. ${TBE}/ascendc/inc)
foreach(definition ${definitions})
  string(REGEX MATCH "(.*/([^/]+))/op_host/" _ ${definition})
  list(APPEND names ${CMAKE_MATCH_2})
  list(APPEND copying COMMAND cp -r ${CMAKE_MATCH_1}/op_kernel/. ${TBE}/ascendc/${CMAKE_MATCH_2})
endforeach()
add_custom_target(gen_bin_scripts ${copying})
set(AICPU_HOST_OBJ_TARGETS ${AICPU_HOST_OBJ_TARGETS} ${definitions} CACHE INTERNAL "It only grows")
add_custom_target(aicpu SOURCES ${AICPU_HOST_OBJ_TARGETS})

foreach(soc ${ASCEND_COMPUTE_UNIT})
  set(${soc}_ALL_COMPUTE_PAIRS ${names} CACHE STRING "The operators, as they were at first")
  add_custom_command(OUTPUT ${TBE}/${soc}/.gen_timestamp
    COMMAND ${GENERATE} scripts ${soc} ${${soc}_ALL_COMPUTE_PAIRS})
  add_custom_target(scripts_${soc} DEPENDS ${TBE}/${soc}/.gen_timestamp)
  add_dependencies(gen_bin_scripts scripts_${soc})
  add_custom_target(prepare_binary_compile_${soc} COMMAND ${GENERATE} commands ${soc} "${ENABLE_OOM}" VERBATIM)
endforeach()

file(GLOB tiling ${CMAKE_SOURCE_DIR}/math/*/op_host/*_tiling.cpp ${CMAKE_SOURCE_DIR}/common/src/*.cpp)
foreach(source ${tiling})
  get_filename_component(name ${source} NAME_WE)
  list(APPEND objects ${name}.o)
  add_custom_command(OUTPUT ${name}.o DEPENDS ${source}
    COMMAND cp ${source} ${name}.o COMMAND echo compile ${name} >> events)
endforeach()
add_custom_command(OUTPUT libophost_math.so DEPENDS ${objects} COMMAND cat ${objects} > libophost_math.so)
add_custom_target(ophost_math DEPENDS libophost_math.so)
