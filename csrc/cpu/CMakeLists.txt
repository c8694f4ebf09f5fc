target_sources(_C PRIVATE bindings.cpp)

# The kernels, once for each instruction set. bindings.cpp chooses among them at run time.
function(add_instruction_set name)
  add_library(cpu_${name} OBJECT kernels.cpp generation/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE MMAOPS_ISA=${name})
  # Only explicit multiply_add calls are fused, so that every code path rounds identically.
  target_compile_options(cpu_${name} PRIVATE -O2 -ffp-contract=off -fno-exceptions ${ARGN})
  target_link_libraries(_C PRIVATE cpu_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(zen4 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
