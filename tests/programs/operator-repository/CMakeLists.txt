# A made-up operator repository. It needs the options that real ones need, and its rules go stale as
# theirs do: copies are never deleted, and what is generated depends on nothing but its own existence.
# Named `nn`, it is limited as ops-nn is.
cmake_minimum_required(VERSION 3.20)
set(PKG_NAME math)
project(${PKG_NAME} NONE)

set(ASCEND_COMPUTE_UNIT ascend910b CACHE STRING "The SOCs")
file(APPEND ${CMAKE_BINARY_DIR}/events "configure\n")
if(NOT IS_DIRECTORY "${ASCEND_INSTALL_PATH}" OR NOT CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "Give ASCEND_INSTALL_PATH and CMAKE_BUILD_TYPE")
endif()
if(NOT ENABLE_BINARY)
  return()
endif()

file(GLOB definitions ${CMAKE_SOURCE_DIR}/math/*/op_host/*_def.cpp)
file(GLOB tiling ${CMAKE_SOURCE_DIR}/math/*/op_host/*_tiling.cpp)
if(ASCEND_OP_NAME)
  foreach(name ${ASCEND_OP_NAME})
    if(NOT IS_DIRECTORY ${CMAKE_SOURCE_DIR}/math/${name})
      message(FATAL_ERROR "No such operator: ${name}")
    endif()
  endforeach()
  if(PKG_NAME STREQUAL nn)
    list(JOIN ASCEND_COMPILE_OPS | chosen)
  elseif(ENABLE_CUSTOM)
    list(JOIN ASCEND_OP_NAME | chosen)
  else()
    message(FATAL_ERROR "A limited tree needs ENABLE_CUSTOM")
  endif()
  list(FILTER definitions INCLUDE REGEX "/math/(${chosen})/op_host/")
  list(FILTER tiling INCLUDE REGEX "/math/(${chosen})/op_host/")
endif()

set(TBE ${CMAKE_BINARY_DIR}/tbe)
set(GENERATE python3 -BES ${CMAKE_SOURCE_DIR}/scripts/util/generate.py ${CMAKE_BINARY_DIR})
set(PREPROCESS g++ -E -P -C -nostdinc -I${CMAKE_SOURCE_DIR} -I${CMAKE_SOURCE_DIR}/math
  -I${CMAKE_SOURCE_DIR}/common/inc -I${CMAKE_SOURCE_DIR}/common/inc/op_host -I${ASCEND_INSTALL_PATH}/include)
if(ENABLE_GEN_ACLNN)
  foreach(definition ${definitions})
    string(REGEX MATCH "([^/]+)/op_host/" _ ${definition})
    file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/autogen)
    execute_process(COMMAND ${PREPROCESS} ${definition} -o ${CMAKE_BINARY_DIR}/autogen/${CMAKE_MATCH_1}
      COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endif()

add_custom_target(shared_copy COMMAND echo shared_copy >> runs
  COMMAND mkdir -p ${TBE}/ascendc/common
  COMMAND cp -r ${CANN_3RD_LIB_PATH}/opbase/pkg_inc/op_common/atvoss ${TBE}/ascendc/common
  COMMAND test ! -d ${CMAKE_SOURCE_DIR}/common/inc/op_kernel
    || cp -r ${CMAKE_SOURCE_DIR}/common/inc/op_kernel/. ${TBE}/ascendc/inc)
add_custom_target(gen_bin_scripts COMMAND echo gen_bin_scripts >> runs DEPENDS shared_copy)
foreach(definition ${definitions})
  string(REGEX MATCH "(.*/([^/]+))/op_host/" _ ${definition})
  list(APPEND names ${CMAKE_MATCH_2})
  add_custom_target(${CMAKE_MATCH_2}_src_copy COMMAND mkdir -p ${TBE}/ascendc
    COMMAND cp -r ${CMAKE_MATCH_1}/op_kernel/. ${TBE}/ascendc/${CMAKE_MATCH_2})
  add_dependencies(gen_bin_scripts ${CMAKE_MATCH_2}_src_copy)
endforeach()
set(AICPU_HOST_OBJ_TARGETS ${AICPU_HOST_OBJ_TARGETS} ${definitions} CACHE INTERNAL "It only grows")
add_custom_target(aicpu SOURCES ${AICPU_HOST_OBJ_TARGETS})

foreach(soc ${ASCEND_COMPUTE_UNIT})
  set(${soc}_ALL_COMPUTE_PAIRS ${names} CACHE STRING "The operators, as they were at first")
  add_custom_command(OUTPUT ${TBE}/${soc}/.gen_timestamp
    COMMAND ${GENERATE} scripts ${soc} ${${soc}_ALL_COMPUTE_PAIRS})
  add_custom_target(scripts_${soc} DEPENDS ${TBE}/${soc}/.gen_timestamp)
  add_dependencies(gen_bin_scripts scripts_${soc})
  add_custom_target(prepare_binary_compile_${soc} COMMAND ${GENERATE} commands ${soc} "${ENABLE_OOM}"
    COMMAND echo commands >> runs DEPENDS gen_bin_scripts VERBATIM)
endforeach()

if(PKG_NAME STREQUAL nn AND ENABLE_CUSTOM)
  return()
endif()
# An object is its preprocessed source, and the library is the objects in a row.
file(GLOB shared ${CMAKE_SOURCE_DIR}/common/src/*.cpp)
foreach(source ${tiling} ${shared})
  get_filename_component(name ${source} NAME_WE)
  get_filename_component(folder ${source} DIRECTORY)
  set(object CMakeFiles/ophost_${PKG_NAME}.dir/${name}.o)
  list(APPEND objects ${object})
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
    COMMAND ${PREPROCESS} -I${folder}/../op_graph ${HOST_FLAGS} -MD -MT ${object} -MF ${object}.d ${source}
      -o ${object}
    COMMAND echo compile ${name} >> events)
endforeach()
add_custom_command(OUTPUT libophost_${PKG_NAME}.so DEPENDS ${objects}
  COMMAND cat ${objects} > libophost_${PKG_NAME}.so)
add_custom_target(ophost_${PKG_NAME} DEPENDS libophost_${PKG_NAME}.so)
