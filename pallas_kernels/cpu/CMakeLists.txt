# Builds the native CPU kernels as one library. `pip install` runs this, and goes on without them if it fails.
cmake_minimum_required(VERSION 3.18)
project(jblend_cpu LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels use the vector types of GCC and Clang.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(kernels MODULE handlers.cc threads.cc)
set_target_properties(kernels PROPERTIES SUFFIX ".so")
target_include_directories(kernels SYSTEM PRIVATE "${JAXLIB}/include")
target_link_libraries(kernels PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT kernels.cc)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx2 -mfma -mf16c)
  target_compile_definitions(kernels PRIVATE WITH_X86)
endif()

install(TARGETS kernels DESTINATION pallas_kernels/cpu)
